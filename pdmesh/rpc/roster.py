"""The workers that a process deals with.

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
from pdmesh.rpc.access import Access
from pdmesh.rpc.membership import Members
from pdmesh.rpc.options import PATIENT, Heartbeat
from pdmesh.rpc.records import check_record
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

RETRY_S = 0.1
ANSWER_TIMEOUTS = 5
"""A worker's event loop gets this many times as long to answer as its pings do."""


class Contact:
    """One incarnation of a worker."""

    def __init__(
        self, record: WorkerRecord, access: Access, heartbeat: Heartbeat = PATIENT
    ) -> None:
        self.record = record
        self.loads = record.status.replicas
        """By replica. They can be newer than the record."""
        self.is_reachable = False
        self.unlisted = asyncio.Event()
        """Set while the bootstrap says that its lease has ended."""
        self._access = access
        self._heartbeat = heartbeat
        self._users = 0
        self._hangs = False
        """It answers only pings, so calls to it would never end."""

    @cached_property
    def channel(self) -> grpc.aio.Channel:
        return self._access.channel(self.record.info.address, self._heartbeat)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[grpc.aio.Channel]:
        """Keeps the channel open: a worker may exit before all that it sent has been read."""
        self._users += 1
        try:
            yield self.channel
        finally:
            self._users -= 1

    def take(self, record: WorkerRecord) -> None:
        """Records come by two ways, and the slower must not undo the faster."""
        if record.status.epoch >= self.record.status.epoch:
            self.record, self.loads = record, record.status.replicas

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Returns once the worker has lost its lease and doesn't answer."""
        await until(self._await_end(), self._watch(on_change))
        self.is_reachable = False

    async def _await_end(self) -> None:
        while await self.unlisted.wait() and self.is_reachable and await self._answers():
            await asyncio.sleep(self._heartbeat.interval_s)

    async def _answers(self) -> bool:
        timeout_s = ANSWER_TIMEOUTS * self._heartbeat.timeout_s
        try:
            await WorkerStub(self.channel).Describe(DescribeRequest(), timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            if not self.unlisted.is_set():
                return True
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                self._hangs = True
            return False
        return True

    async def _watch(self, on_change: Callable[[], None]) -> None:
        info, pause_s, said = self.record.info, RETRY_S, ""
        request = WatchStateRequest(incarnation=info.incarnation)
        while True:
            reason = ""
            try:
                async for update in WorkerStub(self.channel).WatchState(request):
                    check_record(update.worker)
                    if said:
                        log.info("%s can be reached again", info.id)
                    self.take(update.worker)
                    self.is_reachable, pause_s, said = True, RETRY_S, ""
                    on_change()
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
            except RequestError as error:
                reason = str(error)
            if reason and not said:
                log.warning("can't reach %s: %s", info.id, said := reason)
            if self.is_reachable:
                self.is_reachable = False
                on_change()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, self._heartbeat.interval_s)

    async def close(self) -> None:
        while self._users and not self._hangs:
            await asyncio.sleep(1)
        await self.channel.close()


class Roster:
    def __init__(
        self,
        bootstrap: str,
        access: Access,
        heartbeat: Heartbeat,
        on_change: Callable[[str, Contact | None], None],
        role: Role.ValueType = ROLE_UNSPECIFIED,
        is_wanted: Callable[[WorkerRecord], bool] = lambda record: True,
        follows_loads: bool = False,
    ) -> None:
        """`on_change` gets an incarnation and its contact, or None once it has gone."""
        self._access = access
        self._heartbeat = heartbeat
        self._on_change = on_change
        self._is_wanted = is_wanted
        on_load = self._on_load if follows_loads else None
        self._members = Members(bootstrap, access, self._on_member, role, on_load)
        self._tasks = asyncio.TaskGroup()
        self._followed: set[str] = set()
        self.synced = self._members.synced
        self.contacts: dict[str, Contact] = {}

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._members.run())

    def _on_member(self, incarnation: str, record: WorkerRecord | None) -> None:
        contact = self.contacts.get(incarnation)
        if record is None:
            if contact and incarnation in self._followed:
                contact.unlisted.set()
            elif contact:
                self._drop(incarnation)
        elif contact or self._is_wanted(record):
            contact = contact or Contact(record, self._access, self._heartbeat)
            self.contacts[incarnation] = contact
            contact.unlisted.clear()
            contact.take(record)
            if record.status.state != WORKER_STATE_STARTING and incarnation not in self._followed:
                self._followed.add(incarnation)
                self._tasks.create_task(self._follow(incarnation, contact))
            self._on_change(incarnation, contact)

    def _on_load(self, incarnation: str, load: WorkerStatus) -> None:
        if contact := self.contacts.get(incarnation):
            # A copy, or it would keep alive the whole message that it came in.
            contact.loads = WorkerStatus(replicas=load.replicas).replicas
            self._on_change(incarnation, contact)

    async def _follow(self, incarnation: str, contact: Contact) -> None:
        await contact.follow(lambda: self._on_change(incarnation, contact))
        self._followed.remove(incarnation)
        self._drop(incarnation)
        if record := self._members.records.get(incarnation):  # It came back just then.
            self._on_member(incarnation, record)
        await contact.close()

    def _drop(self, incarnation: str) -> None:
        del self.contacts[incarnation]
        self._on_change(incarnation, None)
