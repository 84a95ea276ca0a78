"""The client's side of the bootstrap service: holding a lease, and knowing the others."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

import grpc

from pdmesh.errors import RequestError, StartupError
from pdmesh.rpc.access import Access
from pdmesh.rpc.records import check_record
from pdmesh.rpc.status import refusal
from pdmesh.v1.bootstrap_pb2 import RegisterRequest, WatchRequest, WatchResponse
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.worker_pb2 import Role, WorkerRecord, WorkerStatus

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.05
LONGEST_RETRY_S = 0.5
MIN_REPORT_INTERVAL_S = 0.05
PATIENCE_S = 3.0


class _Client:
    """Keeps one stream to the bootstrap, across the bootstrap's restarts."""

    def __init__(self, address: str, access: Access) -> None:
        self._address = address
        self._access = access
        self.synced = asyncio.Event()
        """Set once the bootstrap has answered."""
        self._is_answered = False

    async def _keep(self, stream: Callable[[grpc.aio.Channel], Awaitable[None]]) -> NoReturn:
        """Being refused ends a process only if it has never been accepted."""
        clock = asyncio.get_running_loop().time
        pause_s, complain_at = FIRST_RETRY_S, clock() + PATIENCE_S
        async with self._access.channel(self._address) as channel:
            while True:
                self._is_answered, reason = False, "it ended the call"
                try:
                    await stream(channel)
                except grpc.aio.AioRpcError as error:
                    reason = error.details() or error.code().name
                    is_refused = error.code() is grpc.StatusCode.UNAUTHENTICATED or refusal(error)
                    if is_refused and not self.synced.is_set():
                        message = f"the bootstrap at {self._address} refuses this process: {reason}"
                        raise StartupError(message) from None
                if self._is_answered:
                    pause_s, complain_at = FIRST_RETRY_S, clock() + PATIENCE_S
                elif clock() > complain_at:
                    log.warning(
                        "waiting for the bootstrap at %s (%s); see --bootstrap, --cluster-tls-ca",
                        self._address,
                        reason,
                    )
                    complain_at = float("inf")
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, LONGEST_RETRY_S)

    def _note_answer(self) -> None:
        self._is_answered = True
        self.synced.set()


@dataclass(frozen=True)
class _Changes:
    of_any_kind: asyncio.Event = field(default_factory=asyncio.Event)
    of_record: asyncio.Event = field(default_factory=asyncio.Event)


class Registration(_Client):
    """Keeps a worker's record at the bootstrap."""

    def __init__(
        self,
        address: str,
        access: Access,
        record: Callable[[], WorkerRecord],
        load: Callable[[], WorkerStatus],
    ) -> None:
        """`load` gives the record's status without its pairings."""
        super().__init__(address, access)
        self._record = record
        self._load = load
        self._load_interval_s = 0.0
        self._changes = _Changes()

    def touch(self) -> None:
        """Has the load sent again, as soon as the bootstrap allows."""
        self._changes.of_any_kind.set()

    def revise(self) -> None:
        """Has the whole record sent again soon."""
        self._changes.of_any_kind.set()
        self._changes.of_record.set()

    async def run(self) -> NoReturn:
        await self._keep(self._hold_lease)

    async def _hold_lease(self, channel: grpc.aio.Channel) -> None:
        lease_s: asyncio.Future[float] = asyncio.Future()
        call = BootstrapStub(channel).Register(self._renewals(lease_s))
        try:
            async for granted in call:
                self._note_answer()
                self._load_interval_s = granted.load_interval_s
                if not lease_s.done():
                    lease_s.set_result(max(granted.lease_s, MIN_REPORT_INTERVAL_S))
        finally:
            call.cancel()
            lease_s.cancel()

    async def _renewals(self, granted: Awaitable[float]) -> AsyncIterator[RegisterRequest]:
        changes = self._changes = _Changes()  # An earlier stream's may still be awaited.
        record = self._record()
        yield RegisterRequest(worker=record)
        lease_s, clock = await granted, asyncio.get_running_loop().time
        while True:
            sent_at = clock()
            await asyncio.sleep(min(MIN_REPORT_INTERVAL_S, lease_s / 6))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(sent_at + lease_s / 2):
                    await changes.of_any_kind.wait()
                    async with asyncio.timeout_at(sent_at + self._load_interval_s):
                        await changes.of_record.wait()
            changes.of_any_kind.clear()
            load = self._load()
            if changes.of_record.is_set() or load.established != record.status.established:
                changes.of_record.clear()
                yield RegisterRequest(worker=(record := self._record()))
            else:
                yield RegisterRequest(load=load)


class Members(_Client):
    """A copy of the bootstrap's list, which stays as it is while the bootstrap is away."""

    def __init__(
        self,
        address: str,
        access: Access,
        on_change: Callable[[str, WorkerRecord | None], None],
        role: Role.ValueType = Role.ROLE_UNSPECIFIED,
        on_load: Callable[[str, WorkerStatus], None] | None = None,
    ) -> None:
        """`on_change` gets an incarnation and its record, or None once it has left."""
        super().__init__(address, access)
        self._on_change = on_change
        self._on_load = on_load
        self._role = role
        self.records: dict[str, WorkerRecord] = {}
        self._unconfirmed: set[str] = set()

    async def run(self) -> NoReturn:
        await self._keep(self._watch)

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        call = BootstrapStub(channel).Watch(
            WatchRequest(role=self._role, loads=bool(self._on_load))
        )
        # A restarted bootstrap starts empty. Workers get one lease to register again.
        self._unconfirmed = set(self.records)
        sweep = None
        try:
            async for update in call:
                self._apply(update)
                self._note_answer()
                sweep = sweep or asyncio.get_running_loop().call_later(
                    update.lease_s,
                    lambda: self._apply(WatchResponse(departed=sorted(self._unconfirmed))),
                )
        finally:
            call.cancel()
            if sweep:
                sweep.cancel()
            # An old load would mislead routing.
            self._apply(WatchResponse(loads=dict.fromkeys(self.records, WorkerStatus())))

    def _apply(self, update: WatchResponse) -> None:
        changes: dict[str, WorkerRecord | None] = {}
        for record in update.workers:
            try:
                check_record(record)
            except RequestError as error:
                log.warning("ignoring a worker that the bootstrap lists: %s", error)
                continue
            changes[record.info.incarnation] = self.records[record.info.incarnation] = record
        for incarnation in update.departed:
            if self.records.pop(incarnation, None):
                changes[incarnation] = None
        self._unconfirmed -= changes.keys()
        for incarnation, changed in changes.items():
            self._on_change(incarnation, changed)
        for incarnation, load in update.loads.items():
            if self._on_load:
                self._on_load(incarnation, load)
