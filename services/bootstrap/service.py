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
from pdmesh.rpc.records import check_record
from pdmesh.rpc.server import RpcServer
from pdmesh.rpc.status import Context, abort
from pdmesh.v1 import bootstrap_pb2 as pb
from pdmesh.v1 import bootstrap_pb2_grpc
from pdmesh.v1.worker_pb2 import WorkerRecord

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Watcher:
    """Changes coalesce here, so a slow watcher costs one entry a worker at most."""

    role: int
    changed: dict[str, None] = field(default_factory=dict)
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def note(self, record: WorkerRecord) -> None:
        if self.role in (0, record.info.role):
            self.changed[record.info.incarnation] = None
            self.wake.set()


class Bootstrap(bootstrap_pb2_grpc.BootstrapServicer):
    def __init__(self, lease_s: float) -> None:
        self._lease_s = lease_s
        self._records: dict[str, WorkerRecord] = {}
        self._holders: dict[str, object] = {}
        """Each lease's newest stream. A worker may reconnect before its old stream is seen dead."""
        self._watchers: list[Watcher] = []
        self.stopping = False
        """Streams that end because this process does are not departures."""

    async def Register(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.RegisterRequest], context: Context
    ) -> None:
        incarnation, stream = "", object()
        try:
            while True:
                async with asyncio.timeout(self._lease_s):
                    record = (await anext(request_iterator)).worker
                check_record(record)
                if incarnation not in ("", record.info.incarnation):
                    raise invalid("worker.info.incarnation", "changed within one stream")
                if not incarnation:
                    incarnation = record.info.incarnation
                    self._holders[incarnation] = stream
                    log.debug("%s joined from %s", record.info.id, record.info.address)
                    await context.write(pb.RegisterResponse(lease_s=self._lease_s))
                if self._holders.get(incarnation) is not stream:
                    return
                if self._records.get(incarnation) != record:
                    self._records[incarnation] = record
                    self._notify(record)
        except (StopAsyncIteration, TimeoutError):
            return
        except RequestError as error:
            await abort(context, error)
        finally:
            if self._holders.get(incarnation) is stream and not self.stopping:
                del self._holders[incarnation]
                if last := self._records.pop(incarnation, None):
                    log.info("%s left", last.info.id)
                    self._notify(last)

    def _notify(self, record: WorkerRecord) -> None:
        for watcher in self._watchers:
            watcher.note(record)

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:  # type: ignore[override]
        watcher = Watcher(request.role)
        for record in self._records.values():
            watcher.note(record)
        self._watchers.append(watcher)
        try:
            while True:
                changed, watcher.changed = watcher.changed, {}
                watcher.wake.clear()
                workers = [self._records[key] for key in changed if key in self._records]
                departed = [key for key in changed if key not in self._records]
                await context.write(
                    pb.WatchResponse(workers=workers, departed=departed, lease_s=self._lease_s)
                )
                await watcher.wake.wait()
        finally:
            self._watchers.remove(watcher)

    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        return pb.ListWorkersResponse(workers=self._records.values())


async def serve(settings: BootstrapSettings, drain: asyncio.Event) -> None:
    rpc = RpcServer.inside(settings.host, settings.port, Access.of(settings))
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
