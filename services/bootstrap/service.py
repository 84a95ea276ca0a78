"""The bootstrap's servicer, which holds workers' leases and tells watchers of changes.

A lease is an open stream, so a worker's death shows at once.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from pdmesh.config.settings import BootstrapSettings
from pdmesh.config.values import join_address
from pdmesh.errors import RequestError, invalid
from pdmesh.membership.records import check_load, check_record
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import SMALL_REQUESTS
from pdmesh.rpc.server import RpcServer
from pdmesh.rpc.status import Context, abort
from pdmesh.runtime.process import announce
from pdmesh.v1 import bootstrap_pb2 as pb
from pdmesh.v1 import bootstrap_pb2_grpc
from pdmesh.v1.worker_pb2 import ROLE_UNSPECIFIED, WorkerRecord, WorkerStatus

log = logging.getLogger(__name__)

LOADS_PER_S = 200
"""All the workers together are asked for at most this many loads. Lease renewals can add more."""
WATCH_PAUSE_S_PER_WORKER = 1e-4
"""A watch pauses between updates, so that a large mesh's changes reach it in batches."""


@dataclass(eq=False)
class Watcher:
    """Changes coalesce here, so a slow watcher costs at most one entry for each worker."""

    role: int
    changed: dict[str, None] = field(default_factory=dict)
    """The incarnations whose records have changed or gone, as an ordered set."""
    loads: dict[str, WorkerStatus] = field(default_factory=dict)
    has_changes: asyncio.Event = field(default_factory=asyncio.Event)

    def note_record(self, record: WorkerRecord) -> None:
        if self.role in (ROLE_UNSPECIFIED, record.info.role):
            self.changed[record.info.incarnation] = None
            self.loads.pop(record.info.incarnation, None)
            self.has_changes.set()

    def note_load(self, record: WorkerRecord, load: WorkerStatus) -> None:
        if self.role in (ROLE_UNSPECIFIED, record.info.role):
            self.loads[record.info.incarnation] = load
            self.has_changes.set()

    def clear(self) -> None:
        self.changed.clear()
        self.loads.clear()
        self.has_changes.clear()


class Bootstrap(bootstrap_pb2_grpc.BootstrapServicer):
    """Its tables are keyed by incarnation."""

    def __init__(self, lease_s: float) -> None:
        self._lease_s = lease_s
        self._records: dict[str, WorkerRecord] = {}
        self._loads: dict[str, WorkerStatus] = {}
        """The loads that are newer than their workers' records."""
        self._lease_streams: dict[str, object] = {}
        """Each lease's newest stream. A worker may reconnect before its old stream is seen dead."""
        self._watchers: list[Watcher] = []
        self._load_watchers: list[Watcher] = []
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.is_stopping = False
        """A stream that ends because this process stops doesn't mean that its worker has left."""

    async def Register(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.RegisterRequest], context: Context
    ) -> None:
        """The first request has a record. Each later one has a record or a load."""
        stream = object()
        incarnation = ""
        sent_interval_s = 0.0
        try:
            while True:
                async with asyncio.timeout(self._lease_s):
                    request = await anext(request_iterator)
                record = request.worker
                is_load = bool(incarnation) and not request.HasField("worker")
                if is_load:
                    check_load(request.load)
                else:
                    check_record(record)
                    if not incarnation:
                        incarnation = record.info.incarnation
                        self._lease_streams[incarnation] = stream
                        log.debug("%s joined from %s", record.info.id, record.info.address)
                    elif incarnation != record.info.incarnation:
                        raise invalid("worker.info.incarnation", "changed within one stream")
                if self._lease_streams.get(incarnation) is not stream:
                    return  # A newer stream has taken over the lease.
                if is_load:
                    self._update_load(incarnation, request.load)
                else:
                    self._update_record(incarnation, record)
                if (interval_s := self._load_interval_s()) != sent_interval_s:
                    sent_interval_s = interval_s
                    await context.write(
                        pb.RegisterResponse(lease_s=self._lease_s, load_interval_s=interval_s)
                    )
        except (StopAsyncIteration, TimeoutError):
            return
        except RequestError as error:
            await abort(context, error)
        finally:
            if self._lease_streams.get(incarnation) is stream and not self.is_stopping:
                self._end_lease(incarnation)

    def _load_interval_s(self) -> float:
        """The workers are counted up to a power of two, so that the interval seldom changes."""
        return (1 << len(self._records).bit_length()) / LOADS_PER_S

    def _update_record(self, incarnation: str, record: WorkerRecord) -> None:
        had_newer_load = self._loads.pop(incarnation, None) is not None
        if had_newer_load or self._records.get(incarnation) != record:
            self._records[incarnation] = record
            self._notify(record)

    def _update_load(self, incarnation: str, load: WorkerStatus) -> None:
        if self._loads.get(incarnation) != load:
            self._loads[incarnation] = load
            for watcher in self._load_watchers:
                watcher.note_load(self._records[incarnation], load)

    def _end_lease(self, incarnation: str) -> None:
        del self._lease_streams[incarnation]
        self._loads.pop(incarnation, None)
        if record := self._records.pop(incarnation, None):
            log.info("%s left", record.info.id)
            self._notify(record)

    def _notify(self, record: WorkerRecord) -> None:
        for watcher in self._watchers:
            watcher.note_record(record)

    def _record_with_load(self, incarnation: str) -> WorkerRecord:
        record = self._records[incarnation]
        if incarnation not in self._loads:
            return record
        merged = WorkerRecord(info=record.info, status=self._loads[incarnation])
        merged.status.pairings.extend(record.status.pairings)
        merged.status.state = record.status.state
        merged.status.epoch = record.status.epoch
        return merged

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:  # type: ignore[override]
        watcher = Watcher(request.role)
        for record in self._records.values():
            watcher.note_record(record)
        self._watchers.append(watcher)
        if request.loads:
            self._load_watchers.append(watcher)
        try:
            while True:
                await context.write(self._take_update(watcher))
                await asyncio.sleep(WATCH_PAUSE_S_PER_WORKER * len(self._records))
                await watcher.has_changes.wait()
        finally:
            self._watchers.remove(watcher)
            if request.loads:
                self._load_watchers.remove(watcher)

    def _take_update(self, watcher: Watcher) -> pb.WatchResponse:
        update = pb.WatchResponse(lease_s=self._lease_s, loads=watcher.loads)
        for incarnation in watcher.changed:
            if incarnation in self._records:
                update.workers.append(self._record_with_load(incarnation))
            else:
                update.departed.append(incarnation)
        watcher.clear()
        return update

    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        return pb.ListWorkersResponse(workers=map(self._record_with_load, self._records))

    async def Lock(self, request: pb.LockRequest, context: Context) -> None:  # type: ignore[override]
        lock = self._locks.setdefault(request.name, asyncio.Lock())
        async with lock:
            await context.write(pb.LockResponse())
            await asyncio.Future()


async def serve(settings: BootstrapSettings, drain: asyncio.Event) -> None:
    rpc = RpcServer.for_cluster(
        settings.host, settings.port, ClusterCredentials.of(settings), SMALL_REQUESTS
    )
    bootstrap = Bootstrap(settings.lease_s)
    bootstrap_pb2_grpc.add_BootstrapServicer_to_server(bootstrap, rpc.server)
    await rpc.start(pb.DESCRIPTOR)
    address = join_address(settings.host, rpc.port)
    log.info("ready on %s", address)
    announce(grpc=address)
    try:
        await drain.wait()
    finally:
        bootstrap.is_stopping = True
        await rpc.stop()
