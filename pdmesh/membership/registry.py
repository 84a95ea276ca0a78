"""Tracks the workers that a gateway or a decode worker deals with.

The bootstrap says who exists. Whether a worker can be reached, and its state, come from a
stream to the worker itself. So a bootstrap that dies, freezes or errs takes no live worker
away, and a worker's death shows without it.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import cached_property

import grpc

from pdmesh.errors import RequestError
from pdmesh.membership.bootstrap_client import BootstrapWatcher
from pdmesh.membership.records import check_record
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import DEFAULT_HEARTBEAT, Heartbeat
from pdmesh.runtime.backoff import Backoff
from pdmesh.tasks import until
from pdmesh.v1.worker_pb2 import (
    ROLE_UNSPECIFIED,
    WORKER_STATE_STARTING,
    DescribeRequest,
    Role,
    WatchStateRequest,
    WorkerRecord,
    WorkerStatus,
)
from pdmesh.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.1
CLOSE_POLL_S = 1
DESCRIBE_TIMEOUT_FACTOR = 5
"""A worker's event loop gets this many times as long to answer a call as a ping gets."""


class RemoteWorker:
    """One incarnation of a worker."""

    def __init__(
        self,
        record: WorkerRecord,
        credentials: ClusterCredentials,
        heartbeat: Heartbeat = DEFAULT_HEARTBEAT,
    ) -> None:
        self.record = record
        self.loads = record.status.replicas
        """The load of each replica, which can be newer than the record."""
        self.work = record.status.work
        """This is as new as `loads`."""
        self.is_reachable = False
        self.busy_s = record.status.busy_s
        """This too can be newer than the record."""
        self.unlisted = asyncio.Event()
        """This is set while the bootstrap says that the worker's lease has ended."""
        self._credentials = credentials
        self._heartbeat = heartbeat
        self._num_users = 0
        self._is_closed = False
        self._is_hung = False
        """Whether the worker answers only pings, so that calls to it would never end."""

    @cached_property
    def channel(self) -> grpc.aio.Channel:
        return self._credentials.channel(self.record.info.address, self._heartbeat)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[grpc.aio.Channel]:
        """Keeps the channel open: a worker may exit before all that it sent has been read.

        If the worker has already left, a call fails as it would for an unreachable worker.
        """
        self._num_users += 1
        try:
            yield self.channel
        except grpc.aio.UsageError as error:
            if not self._is_closed:
                raise
            empty = grpc.aio.Metadata()
            code = grpc.StatusCode.UNAVAILABLE
            raise grpc.aio.AioRpcError(code, empty, empty, "the worker has left") from error
        finally:
            self._num_users -= 1

    async def describe(self, timeout_s: float) -> WorkerRecord:
        """Asks the worker itself for its record, or raises `grpc.RpcError`."""
        with self.in_use() as channel:
            reply = await WorkerStub(channel).Describe(DescribeRequest(), timeout=timeout_s)
        record: WorkerRecord = reply.worker
        return record

    def update_record(self, record: WorkerRecord) -> None:
        """Both the bootstrap and the worker send records, so an older one may come late."""
        self.busy_s = max(self.busy_s, record.status.busy_s)
        if record.status.epoch >= self.record.status.epoch:
            self.record = record
            self.loads = record.status.replicas
            self.work = record.status.work

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Tracks the worker's state, and returns once it has lost its lease and doesn't answer."""
        await until(self._wait_until_gone(), self._watch_state(on_change))
        self.is_reachable = False

    async def _wait_until_gone(self) -> None:
        while True:
            await self.unlisted.wait()
            if not (self.is_reachable and await self._is_alive()):
                return
            await asyncio.sleep(self._heartbeat.interval_s)

    async def _is_alive(self) -> bool:
        timeout_s = DESCRIBE_TIMEOUT_FACTOR * self._heartbeat.timeout_s
        try:
            await self.describe(timeout_s)
        except grpc.aio.AioRpcError as error:
            if not self.unlisted.is_set():
                return True  # The worker got its lease back during the call.
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                self._is_hung = True
            return False
        return True

    async def _watch_state(self, on_change: Callable[[], None]) -> None:
        info = self.record.info
        backoff = Backoff(FIRST_RETRY_S, self._heartbeat.interval_s)
        has_warned = False
        request = WatchStateRequest(incarnation=info.incarnation)
        while True:
            reason = ""
            try:
                async for update in WorkerStub(self.channel).WatchState(request):
                    check_record(update.worker)
                    if has_warned:
                        log.info("%s can be reached again", info.id)
                    self.update_record(update.worker)
                    self.is_reachable = True
                    has_warned = False
                    backoff.reset()
                    on_change()
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
            except RequestError as error:
                reason = str(error)
            if reason and not has_warned:
                log.warning("can't reach %s: %s", info.id, reason)
                has_warned = True
            if self.is_reachable:
                self.is_reachable = False
                on_change()
            await asyncio.sleep(backoff.next_pause_s())

    async def close(self) -> None:
        """Closes the channel once nobody uses it, or at once if the worker is hung."""
        while self._num_users and not self._is_hung:
            await asyncio.sleep(CLOSE_POLL_S)
        self._is_closed = True
        await self.channel.close()


class WorkerRegistry:
    """Has a RemoteWorker for each wanted worker that is listed, or that still answers."""

    def __init__(
        self,
        bootstrap: str,
        credentials: ClusterCredentials,
        heartbeat: Heartbeat,
        on_change: Callable[[str, RemoteWorker | None], None],
        role: Role.ValueType = ROLE_UNSPECIFIED,
        is_wanted: Callable[[WorkerRecord], bool] = lambda record: True,
        follows_loads: bool = False,
    ) -> None:
        """`on_change` gets an incarnation and its RemoteWorker, or None once that has gone."""
        self._credentials = credentials
        self._heartbeat = heartbeat
        self._on_change = on_change
        self._is_wanted = is_wanted
        on_load = self._on_load if follows_loads else None
        self._watcher = BootstrapWatcher(bootstrap, credentials, self._on_record, role, on_load)
        self._tasks = asyncio.TaskGroup()
        self._followed: set[str] = set()
        """The incarnations whose state streams are kept. A worker that is starting has none."""
        self.synced = self._watcher.synced
        self.remotes: dict[str, RemoteWorker] = {}

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._watcher.run())

    async def close(self) -> None:
        """Closes the channels that `run` has left open."""
        for incarnation in sorted(self._followed):
            await self.remotes[incarnation].channel.close()

    def _on_record(self, incarnation: str, record: WorkerRecord | None) -> None:
        remote = self.remotes.get(incarnation)
        if record is None:
            if remote and incarnation in self._followed:
                remote.unlisted.set()
            elif remote:
                self._drop(incarnation)
        elif remote or self._is_wanted(record):
            remote = remote or RemoteWorker(record, self._credentials, self._heartbeat)
            self.remotes[incarnation] = remote
            remote.unlisted.clear()
            remote.update_record(record)
            if record.status.state != WORKER_STATE_STARTING and incarnation not in self._followed:
                self._followed.add(incarnation)
                self._tasks.create_task(self._follow(incarnation, remote))
            self._on_change(incarnation, remote)

    def _on_load(self, incarnation: str, load: WorkerStatus) -> None:
        if remote := self.remotes.get(incarnation):
            remote.busy_s = max(remote.busy_s, load.busy_s)
            # The loads are copied, or they would keep alive the whole message that they came in.
            copied = WorkerStatus(replicas=load.replicas, work=load.work)
            remote.loads = copied.replicas
            remote.work = copied.work
            self._on_change(incarnation, remote)

    async def _follow(self, incarnation: str, remote: RemoteWorker) -> None:
        await remote.follow(lambda: self._on_change(incarnation, remote))
        self._followed.remove(incarnation)
        self._drop(incarnation)
        if record := self._watcher.records.get(incarnation):  # The worker has just come back.
            self._on_record(incarnation, record)
        await remote.close()

    def _drop(self, incarnation: str) -> None:
        del self.remotes[incarnation]
        self._on_change(incarnation, None)
