"""A worker as the gateway knows it: its record, and the load on each of its replicas."""

import asyncio
import copy
import weakref

from pdmesh.kv_transfer.protocol.pairings import is_fake
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.breaker import Breaker
from pdmesh.sampling.features import missing_features
from pdmesh.v1.worker_pb2 import (
    ROLE_DECODE,
    WORKER_STATE_READY,
    Feature,
    ModelFingerprint,
    WorkerInfo,
    WorkerStatus,
)

from ..streaming.token_stream import SharedStreamReader
from .load_table import LoadTable

Features = frozenset[Feature.ValueType]


class Replica:
    """One data-parallel copy of the model. It keeps its row while any request refers to it."""

    def __init__(self, worker: "WorkerState", index: int, table: LoadTable) -> None:
        self.worker = worker
        self.index = index
        self._table = table
        self.row = table.add_row()
        weakref.finalize(self, table.free_row, self.row)

    @property
    def sent_load(self) -> int:
        """The part of the replica's load that this gateway has sent."""
        return int(self._table.sent[self.row])

    @property
    def load(self) -> int:
        return max(self.sent_load, int(self._table.reported[self.row]))

    @property
    def capacity(self) -> int:
        """How many requests the replica can run at once."""
        info = self.worker.info
        return info.max_running_requests // max(1, info.num_replicas)

    def add_load(self, load: int) -> None:
        self._table.sent[self.row] += load

    def mark_chosen(self) -> None:
        self._table.take_turn(self.row)


class WorkerState:
    """One incarnation of a worker."""

    def __init__(self, incarnation: str, remote: RemoteWorker, table: LoadTable) -> None:
        self.incarnation = incarnation
        self.remote = remote
        self.is_decode = self.info.role == ROLE_DECODE
        self.mismatch = ""
        """Why this gateway can't use the worker even when it is ready, if there is a reason."""
        self.draining_since: float | None = None
        self.cache_watch: asyncio.Task[None] | None = None
        self._table = table
        self._breaker = Breaker()
        """An open breaker only makes a worker the last choice, so bad requests can't ban all."""
        self._shared_stream: SharedStreamReader | None = None

        # `refresh` copies these from the record, whose fields are too slow for routing to read.
        self.replicas: list[Replica] = []
        self.agreed_prefills: frozenset[str] = frozenset()
        """The prefill incarnations that this decode worker can read from."""
        self.context_length = 0
        self.fingerprint = ModelFingerprint()
        """The record's fingerprint without `kv_form` and `dtype`. Resuming an answer needs no KV,
        and workers of different types may share an answer, as they do in a handoff."""
        self.missing_features: Features = frozenset()
        self.is_fake = False
        self.is_usable = False
        self._copied_version: object = None

    @property
    def info(self) -> WorkerInfo:
        return self.remote.record.info

    @property
    def status(self) -> WorkerStatus:
        return self.remote.record.status

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def role(self) -> str:
        return "decode" if self.is_decode else "prefill"

    @property
    def is_switching(self) -> bool:
        """Whether it is draining in order to return with the other role."""
        return bool(self.status.next_role)

    @property
    def engine(self) -> str:
        """A record that names no engine comes from a release that had only pdmesh's own."""
        return self.info.engine or "pdmesh"

    @property
    def page_size(self) -> int:
        return self.info.geometries[0].page_size

    def supports(self, features: Features) -> bool:
        return self.missing_features.isdisjoint(features)

    def shared_stream(self) -> SharedStreamReader:
        """Returns the worker's shared stream, after opening a new one if none is open."""
        if not (self._shared_stream and self._shared_stream.is_open):
            self._shared_stream = SharedStreamReader(self.remote.channel)
        return self._shared_stream

    def on_success(self) -> None:
        self._breaker.on_success()
        self._publish_breaker()

    def on_failure(self, now: float) -> None:
        self._breaker.on_failure(now)
        self._publish_breaker()

    def _publish_breaker(self) -> None:
        for replica in self.replicas:
            self._table.avoid_until[replica.row] = self._breaker.open_until

    def refresh(self) -> bool:
        """Reads the remote worker again. Returns whether more has changed than its load."""
        status = self.status
        version = (
            status.epoch,
            status.state,
            self.remote.is_reachable,
            self.mismatch,
            self.info.SerializeToString(),
        )
        has_changed = version != self._copied_version
        if has_changed:
            self._copied_version = version
            self._copy_record()
        self._copy_loads()
        return has_changed

    def _copy_record(self) -> None:
        info = self.info
        self.agreed_prefills = frozenset(
            pairing.prefill_incarnation
            for pairing in self.status.pairings
            if pairing.transport and not pairing.error
        )
        self.context_length = info.context_length
        self.fingerprint = copy.deepcopy(info.fingerprint)
        self.fingerprint.ClearField("kv_form")
        self.fingerprint.ClearField("dtype")
        self.missing_features = missing_features(info)
        self.is_fake = is_fake(info)
        is_ready = self.status.state == WORKER_STATE_READY and not self.mismatch
        # Only decode workers need to reach a prefill worker, and they report on that.
        self.is_usable = is_ready and (self.remote.is_reachable or not self.is_decode)
        if not self.replicas:
            indices = range(max(1, info.num_replicas))
            self.replicas = [Replica(self, index, self._table) for index in indices]

    def _copy_loads(self) -> None:
        reports = self.remote.loads
        for replica in self.replicas:
            load = 0
            if replica.index < len(reports):
                report = reports[replica.index]
                load = report.requests_active if self.is_decode else report.prompt_tokens_pending
            self._table.reported[replica.row] = load
