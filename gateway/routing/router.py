"""Which of one model's workers can serve, and which should serve the next request."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.membership.registry import RemoteWorker
from pdmesh.sampling.features import feature_names
from pdmesh.v1.decode_pb2 import (
    LOCAL_PREFILL_AUTO,
    LOCAL_PREFILL_FALLBACK,
    LOCAL_PREFILL_UNSPECIFIED,
)
from pdmesh.v1.worker_pb2 import WORKER_STATE_DRAINING, WorkerInfo

from .capabilities import find_unsupported
from .decision import RequestHistory, RoutingDecision
from .headcount import Headcount
from .load_table import Array, LoadTable
from .policies import POLICIES, CostWeights
from .prefix_index import PrefixIndex, TokenizedPrompt
from .snapshot import RoutingSnapshot, rows_of
from .workers import Features, Replica, WorkerState

log = logging.getLogger(__name__)

MAX_PREFILL_CHOICES = 3
LOCAL_PREFILL_MODES = {
    "never": LOCAL_PREFILL_UNSPECIFIED,
    "fallback": LOCAL_PREFILL_FALLBACK,
    "auto": LOCAL_PREFILL_AUTO,
}

# Penalties rank replicas before any cost does. Each outweighs all of those above it together.
NOT_SHARING_PENALTY = 1
UNPAIRED_PENALTY = 2
OPEN_BREAKER_PENALTY = 4
ALREADY_TRIED_PENALTY = 8


@dataclass(slots=True)
class _Ranking:
    """What orders the replicas for one request. Each array has the load table's rows."""

    penalties: Array
    loads: Array
    cached_tokens: Array
    last_turns: Array

    def prefer(self, holders: set[Replica], num_prompt_tokens: int) -> None:
        """Puts the replicas that have the prompt first, unless they have no room to decode."""
        self.penalties += NOT_SHARING_PENALTY
        for replica in holders:
            num_in_last_page = num_prompt_tokens % replica.worker.page_size
            self.cached_tokens[replica.row] = num_prompt_tokens - num_in_last_page
            if not replica.worker.is_decode or replica.load < replica.capacity:
                self.penalties[replica.row] -= NOT_SHARING_PENALTY

    def best_first(self, rows: Array, weights: CostWeights) -> Array:
        """Sorts by penalty, then by cost, and of equals puts the longest unused first."""
        savings = weights.per_uncached_token * self.cached_tokens[rows]
        costs = weights.per_load * self.loads[rows] - savings
        return rows[np.lexsort((self.last_turns[rows], costs, self.penalties[rows]))]


class Router:
    def __init__(self, settings: GatewaySettings, tokenizer_digest: str) -> None:
        self.model_name = settings.model_name
        self._settings = settings
        self._tokenizer_digest = tokenizer_digest
        self._policy = POLICIES[settings.routing_policy]
        self._local_prefill = LOCAL_PREFILL_MODES[settings.local_prefill]
        self._allows_local_prefill = settings.local_prefill != "never"
        self._table = LoadTable()
        self._snapshot: RoutingSnapshot | None = None
        self._expected_have_joined = False
        self._draining: set[str] = set()
        self.workers: dict[str, WorkerState] = {}
        """Every known worker, usable or not, by incarnation."""
        self._headcount = Headcount(settings.expect_prefill, settings.expect_decode)
        self.prefix_index = PrefixIndex(self._table)
        self.has_draining = asyncio.Event()
        self.changed = asyncio.Event()

    @property
    def snapshot(self) -> RoutingSnapshot:
        if self._snapshot is None:
            self._snapshot = RoutingSnapshot(self.workers.values())
        return self._snapshot

    @property
    def expected(self) -> dict[str, int]:
        """How many workers of each role there should be, after any scaling, switch and drain."""
        return self._headcount.by_role

    def capacity(self) -> int:
        """Returns how many requests the decode workers can run at once."""
        return self.snapshot.capacity

    def num_places(self) -> int:
        """Returns how many of the model's answers may be running or waiting."""
        return self.capacity() + self._settings.max_queued_requests

    def context_length(self, features: Features = frozenset()) -> int:
        """Returns the longest context of a usable decode worker with these features, or else 0."""
        return self.snapshot.capable_of(features).context_length

    # Following the workers.

    def on_worker(self, incarnation: str, remote: RemoteWorker | None) -> None:
        """The worker registry calls this at each change. None means that the worker is gone."""
        if remote is None:
            self._remove_worker(incarnation)
        elif not self._update_worker(incarnation, remote):
            return
        self._snapshot = None
        if not self._expected_have_joined:
            self._expected_have_joined = not self._why_not_joined()
        if self._draining:
            self.has_draining.set()
        else:
            self.has_draining.clear()
        self.changed.set()

    def _remove_worker(self, incarnation: str) -> None:
        worker = self.workers.pop(incarnation)
        if worker.cache_watch:
            worker.cache_watch.cancel()
        self._draining.discard(incarnation)

    def _update_worker(self, incarnation: str, remote: RemoteWorker) -> bool:
        """Returns whether more has changed than the worker's load."""
        if incarnation not in self.workers:
            self.workers[incarnation] = WorkerState(incarnation, remote, self._table)
        worker = self.workers[incarnation]
        if worker.status.state == WORKER_STATE_DRAINING and worker.draining_since is None:
            worker.draining_since = time.monotonic()
            self._draining.add(incarnation)
            if not (worker.mismatch or self._mismatch(worker.info)):
                self._headcount.on_drain(worker)
        if not worker.mismatch and (mismatch := self._mismatch(worker.info)):
            worker.mismatch = f"{worker.id} {mismatch}"
            log.warning("not routing to %s: it %s", worker.id, mismatch)
        was_usable = worker.is_usable
        has_changed = worker.refresh()
        if worker.is_usable and not was_usable:
            self._headcount.include(self.workers.values())
        return has_changed

    def _mismatch(self, info: WorkerInfo) -> str:
        name = self.model_name
        if info.served_model_name != name:
            return f"serves {info.served_model_name}, not {name}; see --served-model-name"
        if info.fingerprint.tokenizer not in ("", self._tokenizer_digest):
            return (
                f"has tokenizer {info.fingerprint.tokenizer}, not {self._tokenizer_digest}; "
                "give the gateway the same --model"
            )
        return ""

    @property
    def follows_caches(self) -> bool:
        """Whether any choice depends on what the workers have cached."""
        settings = self._settings
        return settings.routing_policy == "cache_aware" or settings.local_prefill == "auto"

    def watch_caches(self) -> None:
        """Starts following the caches of new workers."""
        if self.follows_caches:
            for worker in self.workers.values():
                if worker.is_usable and not worker.cache_watch:
                    worker.cache_watch = asyncio.create_task(self.prefix_index.watch(worker))

    # Readiness.

    def why_not_ready(self) -> str | None:
        return self.why_still_starting() or self.why_not_serving(self.snapshot)

    def why_still_starting(self) -> str | None:
        """Returns None for good once the expected workers have joined."""
        return None if self._expected_have_joined else self._why_not_joined()

    def _why_not_joined(self) -> str | None:
        """A worker has joined when it is paired, so that a refusal comes before readiness."""
        settings = self._settings
        snapshot = self.snapshot
        joined_prefills: set[str] = set()
        num_decodes = 0
        for decode in snapshot.decodes:
            paired = snapshot.paired_prefills(decode)
            joined_prefills |= paired
            if paired or not settings.expect_prefill:
                num_decodes += 1
        num_prefills = len(joined_prefills)
        if num_prefills >= settings.expect_prefill and num_decodes >= settings.expect_decode:
            return None
        # After a switch, the expected workers may all be here with other roles.
        has_switched = any(worker.info.switch_reason for worker in self.workers.values())
        num_usable = len(snapshot.prefills) + len(snapshot.decodes)
        if has_switched and num_usable >= settings.expect_prefill + settings.expect_decode:
            return None
        return (
            f"{num_prefills} of {settings.expect_prefill} prefill and "
            f"{num_decodes} of {settings.expect_decode} decode workers have joined"
        )

    def why_not_serving(self, snapshot: RoutingSnapshot) -> str | None:
        if not snapshot.decodes:
            for worker in self.workers.values():
                if worker.is_decode and worker.mismatch:
                    return f"no decode worker is available: {worker.mismatch}"
            return "no decode worker is available"
        if not (self._allows_local_prefill or snapshot.can_hand_off):
            return "no prefill worker is available, and gateway.local_prefill is never"
        return None

    def may_recover(self, history: RequestHistory) -> bool:
        """Returns whether workers that could serve the request remain, if starting or silent."""

        def could_serve(worker: WorkerState) -> bool:
            is_loading = not worker.fingerprint.weights
            may_have_model = is_loading or history.fingerprint in (None, worker.fingerprint)
            is_suitable = may_have_model and worker.supports(history.features)
            return is_suitable and not worker.mismatch and worker.draining_since is None

        candidates = [worker for worker in self.workers.values() if could_serve(worker)]
        decodes = [worker for worker in candidates if worker.is_decode]
        has_prefill = len(candidates) > len(decodes)
        if has_prefill or self._allows_local_prefill:
            return bool(decodes)
        return any(worker.is_fake for worker in decodes)

    # Routing one request.

    def route(
        self, prompt: TokenizedPrompt, max_new_tokens: int, history: RequestHistory | None = None
    ) -> RoutingDecision | None:
        """Returns None if no worker has the context for the prompt and the whole answer."""
        history = history or RequestHistory()
        snapshot = self.snapshot.capable_of(history.features)
        if reason := self.why_not_serving(snapshot):
            raise self._refusal(reason, history)
        # Only the client's own prompt must fit a prefill worker. If the answer so far makes it too
        # long, the decode worker computes it.
        num_original_tokens = len(prompt.token_ids)
        num_tokens = num_original_tokens + len(history.answer_token_ids)

        num_total_tokens = num_tokens + max_new_tokens
        decode_rows = self._decode_rows(snapshot, num_original_tokens, num_total_tokens, history)
        if not len(decode_rows):
            return None
        ranking = _Ranking(
            penalties=self._penalties(snapshot, num_original_tokens, history),
            loads=self._table.loads(),
            cached_tokens=self.prefix_index.cached_tokens(prompt),
            last_turns=self._table.last_turn,
        )
        if history.prompt_holders:
            ranking.prefer(history.prompt_holders, num_original_tokens)

        def ranked(rows: Array, is_decode: bool) -> Iterator[Replica]:
            weights = self._policy(is_decode, num_tokens)
            return (snapshot.replica_at[row] for row in ranking.best_first(rows, weights))

        decode = next(ranked(decode_rows, is_decode=True))
        prefill_rows = snapshot.prefill_rows(decode.worker, num_original_tokens)
        uncached_tokens = {
            replica: num_tokens - int(ranking.cached_tokens[replica.row])
            for replica in _prefill_choices(ranked(prefill_rows, is_decode=False))
        }
        return RoutingDecision(decode, uncached_tokens, self._local_prefill)

    def _refusal(self, reason: str, history: RequestHistory) -> RequestError:
        """`reason` says why the usable workers that have the request's features can't serve."""
        features = history.features
        # A request that has had a capable worker was valid, even if none is left for it now.
        if features and not history.is_under_way:
            workers = self.workers.values()
            if error := find_unsupported(workers, features, self._allows_local_prefill):
                return error
        reason = self.why_not_serving(self.snapshot) or reason + self.scope_note(features)
        return RequestError(Code.UNAVAILABLE, reason)

    def scope_note(self, features: Features) -> str:
        """Returns what an error must add if these features have ruled out any usable worker."""
        if self.snapshot.capable_of(features) is self.snapshot:
            return ""
        return f" (counting only workers that support {' and '.join(feature_names(features))})"

    def _decode_rows(
        self,
        snapshot: RoutingSnapshot,
        num_prompt_tokens: int,
        num_total_tokens: int,
        history: RequestHistory,
    ) -> Array:
        """Returns the rows of the decode replicas that can serve the request."""
        can_serve = snapshot.context_mask(num_total_tokens)
        if history.fingerprint is not None:
            can_continue = snapshot.model_mask(history.fingerprint)
            if not self._allows_local_prefill:
                can_continue = can_continue & snapshot.handoff_mask(0)
            if not can_continue.any():
                reason = "no decode worker with the same weights is left"
                raise RequestError(Code.UNAVAILABLE, reason)
            can_serve &= can_continue
        if not self._allows_local_prefill:
            can_serve &= snapshot.handoff_mask(num_prompt_tokens)
        return snapshot.decode_rows[can_serve]

    def _penalties(
        self, snapshot: RoutingSnapshot, num_prompt_tokens: int, history: RequestHistory
    ) -> Array:
        penalties = np.where(self._table.avoid_until > time.monotonic(), OPEN_BREAKER_PENALTY, 0)
        unpaired_rows = snapshot.decode_rows[snapshot.unpaired_mask(num_prompt_tokens)]
        penalties[unpaired_rows] += UNPAIRED_PENALTY
        if tried := [self.workers[each] for each in history.tried if each in self.workers]:
            penalties[rows_of(tried)] += ALREADY_TRIED_PENALTY
        return penalties


def _prefill_choices(best_first: Iterator[Replica]) -> list[Replica]:
    """Takes the best replica from each of the best few workers."""
    by_worker: dict[WorkerState, Replica] = {}
    for replica in best_first:
        by_worker.setdefault(replica.worker, replica)
        if len(by_worker) == MAX_PREFILL_CHOICES:
            break
    return list(by_worker.values())
