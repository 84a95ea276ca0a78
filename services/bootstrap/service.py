"""Leases and watches. A lease is an open stream, so a worker's death shows at once."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from pdmesh.config.settings import BootstrapSettings
from pdmesh.config.values import join_address
from pdmesh.errors import RequestError, invalid
from pdmesh.launch.process import announce
from pdmesh.rpc.access import Access
from pdmesh.rpc.options import SMALL_REQUESTS
from pdmesh.rpc.records import check_load, check_record
from pdmesh.rpc.server import RpcServer
from pdmesh.rpc.status import Context, abort
from pdmesh.v1 import bootstrap_pb2 as pb
from pdmesh.v1 import bootstrap_pb2_grpc
from pdmesh.v1.worker_pb2 import WorkerRecord, WorkerStatus

log = logging.getLogger(__name__)


LOADS_PER_S = 200
"""What all the workers together are asked to stay within. Renewing their leases can take more."""
WATCH_PAUSE_S = 1e-4
"""For each worker, so that a large mesh's changes reach a watcher in batches."""


@dataclass(eq=False)
class Watcher:
    """Changes coalesce here, so a slow watcher costs one entry a worker at most."""

    role: int
    changed: dict[str, None] = field(default_factory=dict)
    loads: dict[str, WorkerStatus] = field(default_factory=dict)
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def note(self, record: WorkerRecord, load: WorkerStatus | None = None) -> None:
        if self.role in (0, record.info.role):
            if load is None:
                self.changed[record.info.incarnation] = None
                self.loads.pop(record.info.incarnation, None)
            else:
                self.loads[record.info.incarnation] = load
            self.wake.set()


class Bootstrap(bootstrap_pb2_grpc.BootstrapServicer):
    def __init__(self, lease_s: float) -> None:
        self._lease_s = lease_s
        self._records: dict[str, WorkerRecord] = {}
        self._loads: dict[str, WorkerStatus] = {}
        """Those that are newer than their records."""
        self._holders: dict[str, object] = {}
        """Each lease's newest stream. A worker may reconnect before its old stream is seen dead."""
        self._watchers: list[Watcher] = []
        self._load_watchers: list[Watcher] = []
        self.stopping = False
        """Streams that end because this process does are not departures."""

    async def Register(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.RegisterRequest], context: Context
    ) -> None:
        incarnation, stream, told_s = "", object(), 0.0
        try:
            while True:
                async with asyncio.timeout(self._lease_s):
                    request = await anext(request_iterator)
                record = request.worker
                if is_load := bool(incarnation) and not request.HasField("worker"):
                    check_load(request.load)
                else:
                    check_record(record)
                    if incarnation not in ("", record.info.incarnation):
                        raise invalid("worker.info.incarnation", "changed within one stream")
                if not incarnation:
                    incarnation = record.info.incarnation
                    self._holders[incarnation] = stream
                    log.debug("%s joined from %s", record.info.id, record.info.address)
                if self._holders.get(incarnation) is not stream:
                    return
                if is_load:
                    self._take_load(incarnation, request.load)
                elif self._loads.pop(incarnation, None) or self._records.get(incarnation) != record:
                    self._records[incarnation] = record
                    self._notify(record)
                # In powers of two, so that it seldom changes.
                interval_s = (1 << len(self._records).bit_length()) / LOADS_PER_S
                if told_s != interval_s:
                    told_s = interval_s
                    await context.write(
                        pb.RegisterResponse(lease_s=self._lease_s, load_interval_s=interval_s)
                    )
        except (StopAsyncIteration, TimeoutError):
            return
        except RequestError as error:
            await abort(context, error)
        finally:
            if self._holders.get(incarnation) is stream and not self.stopping:
                del self._holders[incarnation]
                self._loads.pop(incarnation, None)
                if last := self._records.pop(incarnation, None):
                    log.info("%s left", last.info.id)
                    self._notify(last)

    def _take_load(self, incarnation: str, load: WorkerStatus) -> None:
        if self._loads.get(incarnation) != load:
            self._loads[incarnation] = load
            for watcher in self._load_watchers:
                watcher.note(self._records[incarnation], load)

    def _notify(self, record: WorkerRecord) -> None:
        for watcher in self._watchers:
            watcher.note(record)

    def _current(self, incarnation: str) -> WorkerRecord:
        record = self._records[incarnation]
        if incarnation not in self._loads:
            return record
        current = WorkerRecord(info=record.info, status=self._loads[incarnation])
        current.status.pairings.extend(record.status.pairings)
        current.status.state, current.status.epoch = record.status.state, record.status.epoch
        return current

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:  # type: ignore[override]
        watcher = Watcher(request.role)
        for record in self._records.values():
            watcher.note(record)
        lists = [self._watchers, *([self._load_watchers] if request.loads else [])]
        for watchers in lists:
            watchers.append(watcher)
        try:
            while True:
                changed, loads, watcher.changed, watcher.loads = (
                    watcher.changed,
                    watcher.loads,
                    {},
                    {},
                )
                watcher.wake.clear()
                update = pb.WatchResponse(
                    workers=[self._current(key) for key in changed if key in self._records],
                    departed=[key for key in changed if key not in self._records],
                    lease_s=self._lease_s,
                    loads=loads,
                )
                await context.write(update)
                await asyncio.sleep(WATCH_PAUSE_S * len(self._records))
                await watcher.wake.wait()
        finally:
            for watchers in lists:
                watchers.remove(watcher)

    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        return pb.ListWorkersResponse(workers=map(self._current, self._records))


async def serve(settings: BootstrapSettings, drain: asyncio.Event) -> None:
    rpc = RpcServer.inside(settings.host, settings.port, Access.of(settings), SMALL_REQUESTS)
    bootstrap = Bootstrap(settings.lease_s)
    bootstrap_pb2_grpc.add_BootstrapServicer_to_server(bootstrap, rpc.server)
    await rpc.start(pb.DESCRIPTOR)
    address = join_address(settings.host, rpc.port)
    log.info("ready on %s", address)
    announce(grpc=address)
    try:
        await drain.wait()
    finally:
        bootstrap.stopping = True
        await rpc.stop()
