"""The usable workers, arranged for routing. It is made again when one changes beyond its load."""

import bisect
from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np

from pdmesh.v1.worker_pb2 import ModelFingerprint

from .load_table import Array
from .workers import Features, Replica, WorkerState


def rows_of(workers: Iterable[WorkerState]) -> Array:
    """Returns the load table's row for each replica of these workers."""
    return np.array([replica.row for worker in workers for replica in worker.replicas], np.intp)


class RoutingSnapshot:
    """A mask has a boolean for each decode replica, in the order of `decode_rows`."""

    def __init__(self, workers: Collection[WorkerState]) -> None:
        self.decodes = [worker for worker in eligible_decodes(workers) if worker.is_usable]
        self.prefills = {
            worker.incarnation: worker
            for worker in workers
            if worker.is_usable and not worker.is_decode
        }
        self.capacity = sum(worker.info.max_running_requests for worker in self.decodes)
        self.context_length = max((worker.context_length for worker in self.decodes), default=0)
        self.replica_at: dict[int, Replica] = {
            replica.row: replica for worker in self._workers() for replica in worker.replicas
        }
        self.decode_rows = rows_of(self.decodes)
        self.fake_mask = self._mask([worker.is_fake for worker in self.decodes])

        self._context_by_row = np.zeros(max(self.replica_at, default=0) + 1, np.int64)
        contexts = [replica.worker.context_length for replica in self.replica_at.values()]
        self._context_by_row[list(self.replica_at)] = contexts
        self._decode_contexts = self._context_by_row[self.decode_rows]
        self._prefill_contexts = sorted({w.context_length for w in self.prefills.values()})

        # The methods below remember their results here.
        self._unpaired_masks: dict[int, Array] = {}
        self._model_masks: dict[bytes, Array] = {}
        self._prefill_rows: dict[WorkerState, Array] = {}
        self._capable_snapshots: dict[Features, RoutingSnapshot] = {}

    def capable_of(self, features: Features) -> "RoutingSnapshot":
        """Returns the snapshot of only those workers that have all of these features."""
        if not features or features.isdisjoint(self._missing_features):
            return self
        scarce = features & self._missing_features
        if scarce not in self._capable_snapshots:
            capable = [worker for worker in self._workers() if worker.supports(scarce)]
            self._capable_snapshots[scarce] = RoutingSnapshot(capable)
        return self._capable_snapshots[scarce]

    @cached_property
    def _missing_features(self) -> Features:
        """At least one usable worker lacks each of these features."""
        return frozenset().union(*(worker.missing_features for worker in self._workers()))

    def _workers(self) -> list[WorkerState]:
        return [*self.decodes, *self.prefills.values()]

    def _mask(self, value_by_worker: list[bool]) -> Array:
        num_replicas = np.array([len(worker.replicas) for worker in self.decodes], np.intp)
        return np.array(value_by_worker, bool).repeat(num_replicas)

    def context_mask(self, num_tokens: int) -> Array:
        """Marks the replicas whose context holds this many tokens."""
        return self._decode_contexts >= num_tokens

    def unpaired_mask(self, num_prompt_tokens: int) -> Array:
        """Marks the replicas that have no prefill worker with the context for such a prompt."""
        num_too_short = bisect.bisect_left(self._prefill_contexts, num_prompt_tokens)
        if num_too_short not in self._unpaired_masks:
            long_enough = {
                incarnation
                for incarnation, worker in self.prefills.items()
                if worker.context_length >= num_prompt_tokens
            }
            unpaired = [long_enough.isdisjoint(worker.agreed_prefills) for worker in self.decodes]
            self._unpaired_masks[num_too_short] = self._mask(unpaired)
        return self._unpaired_masks[num_too_short]

    def handoff_mask(self, num_prompt_tokens: int) -> Array:
        """Marks the replicas that can serve such a prompt without computing it themselves."""
        mask: Array = self.fake_mask | ~self.unpaired_mask(num_prompt_tokens)
        return mask

    @cached_property
    def can_hand_off(self) -> bool:
        return bool(self.handoff_mask(0).any())

    def model_mask(self, fingerprint: ModelFingerprint) -> Array:
        """Marks the replicas that have this model."""
        key = fingerprint.SerializeToString()
        if key not in self._model_masks:
            matches = [worker.fingerprint == fingerprint for worker in self.decodes]
            self._model_masks[key] = self._mask(matches)
        return self._model_masks[key]

    def paired_prefills(self, decode: WorkerState) -> frozenset[str]:
        """Returns the incarnations of the usable prefill workers that `decode` can read from."""
        return decode.agreed_prefills.intersection(self.prefills)

    def prefill_rows(self, decode: WorkerState, num_prompt_tokens: int) -> Array:
        """Returns the rows of the prefill replicas that can compute such a prompt for `decode`."""
        if decode not in self._prefill_rows:
            paired = [self.prefills[incarnation] for incarnation in self.paired_prefills(decode)]
            self._prefill_rows[decode] = rows_of(paired)
        rows = self._prefill_rows[decode]
        return rows[self._context_by_row[rows] >= num_prompt_tokens]


def eligible_decodes(workers: Iterable[WorkerState]) -> list[WorkerState]:
    """Workers with the fake transport serve only where no real one has joined, ready or not."""
    decodes = [worker for worker in workers if worker.is_decode and not worker.mismatch]
    real = [worker for worker in decodes if not worker.is_fake]
    return real or decodes
