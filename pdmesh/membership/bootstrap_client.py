"""The bootstrap's two clients: one holds a worker's lease, and one watches the list of workers."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

import grpc

from pdmesh.errors import RequestError, StartupError
from pdmesh.membership.records import check_record
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.status import request_error_of
from pdmesh.runtime.backoff import Backoff
from pdmesh.v1.bootstrap_pb2 import RegisterRequest, WatchRequest, WatchResponse
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.worker_pb2 import Role, WorkerRecord, WorkerStatus

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.05
LONGEST_RETRY_S = 0.5
MIN_REPORT_INTERVAL_S = 0.05
BUSY_REPORT_INTERVAL_S = 0.25
"""A worker with requests reports this often, if the bootstrap allows, since its counters rise."""
WARN_AFTER_S = 3.0
"""A bootstrap that doesn't answer for this long gets one warning."""


class _BootstrapClient:
    """Keeps one stream to the bootstrap, across the bootstrap's restarts."""

    def __init__(self, address: str, credentials: ClusterCredentials) -> None:
        self._address = address
        self._credentials = credentials
        self.synced = asyncio.Event()
        """This is set once the bootstrap has answered for the first time."""
        self._stream_was_answered = False

    async def _keep_streaming(
        self, stream: Callable[[grpc.aio.Channel], Awaitable[None]]
    ) -> NoReturn:
        """Runs `stream` again whenever it ends."""
        clock = asyncio.get_running_loop().time
        backoff = Backoff(FIRST_RETRY_S, LONGEST_RETRY_S)
        warn_at = clock() + WARN_AFTER_S
        async with self._credentials.channel(self._address) as channel:
            while True:
                self._stream_was_answered = False
                reason = "it ended the call"
                try:
                    await stream(channel)
                except grpc.aio.AioRpcError as error:
                    reason = error.details() or error.code().name
                    # A refusal ends a process only if the process has never been accepted.
                    is_refused = (
                        error.code() is grpc.StatusCode.UNAUTHENTICATED or request_error_of(error)
                    )
                    if is_refused and not self.synced.is_set():
                        message = f"the bootstrap at {self._address} refuses this process: {reason}"
                        raise StartupError(message) from None
                if self._stream_was_answered:
                    backoff.reset()
                    warn_at = clock() + WARN_AFTER_S
                elif clock() > warn_at:
                    log.warning(
                        "waiting for the bootstrap at %s (%s); see --bootstrap, --cluster-tls-ca",
                        self._address,
                        reason,
                    )
                    warn_at = float("inf")
                await asyncio.sleep(backoff.next_pause_s())

    def _note_answer(self) -> None:
        self._stream_was_answered = True
        self.synced.set()


@dataclass(frozen=True)
class _Changes:
    """What has changed since the last renewal."""

    load_or_record: asyncio.Event = field(default_factory=asyncio.Event)
    record: asyncio.Event = field(default_factory=asyncio.Event)


async def _ending_on_error(
    renewals: AsyncIterator[RegisterRequest],
) -> AsyncIterator[RegisterRequest]:
    """If building a renewal fails, logs the error and ends the stream, so the worker reconnects.

    Otherwise gRPC would hide the error and cancel the task that reads the replies, and the worker
    would live on without a lease.
    """
    try:
        async for renewal in renewals:
            yield renewal
    except Exception:
        log.exception("couldn't report to the bootstrap, so this worker registers again")


class Registration(_BootstrapClient):
    """Keeps a worker's record at the bootstrap."""

    def __init__(
        self,
        address: str,
        credentials: ClusterCredentials,
        record: Callable[[], WorkerRecord],
        load: Callable[[], WorkerStatus],
    ) -> None:
        """`record` gives the whole record, and `load` gives its status without the pairings."""
        super().__init__(address, credentials)
        self._record = record
        self._load = load
        self._load_interval_s = 0.0
        self._changes = _Changes()

    def report_load(self) -> None:
        """Asks for the load to be sent again, as soon as the bootstrap allows."""
        self._changes.load_or_record.set()

    def report_record(self) -> None:
        """Asks for the whole record to be sent again, without waiting for the load interval."""
        self._changes.load_or_record.set()
        self._changes.record.set()

    async def run(self) -> NoReturn:
        await self._keep_streaming(self._hold_lease)

    async def _hold_lease(self, channel: grpc.aio.Channel) -> None:
        lease_s: asyncio.Future[float] = asyncio.Future()
        call = BootstrapStub(channel).Register(_ending_on_error(self._renewals(lease_s)))
        try:
            async for granted in call:
                self._note_answer()
                self._load_interval_s = granted.load_interval_s
                if not lease_s.done():
                    lease_s.set_result(max(granted.lease_s, MIN_REPORT_INTERVAL_S))
        finally:
            call.cancel()
            lease_s.cancel()

    async def _renewals(self, granted_s: Awaitable[float]) -> AsyncIterator[RegisterRequest]:
        """Yields the record, and then a record or a load each time that the lease is renewed."""
        # An earlier stream may still be waiting on its own events, and must not take these.
        changes = self._changes = _Changes()
        record = self._record()
        yield RegisterRequest(worker=record)
        lease_s = await granted_s
        load = record.status
        while True:
            await self._wait_for_renewal(changes, lease_s, is_busy=load.requests_active > 0)
            changes.load_or_record.clear()
            load = self._load()
            if changes.record.is_set() or load.established != record.status.established:
                changes.record.clear()
                record = self._record()
                yield RegisterRequest(worker=record)
            else:
                yield RegisterRequest(load=load)

    async def _wait_for_renewal(self, changes: _Changes, lease_s: float, is_busy: bool) -> None:
        """Waits for a new record, for a new load and the load interval, or for half a lease."""
        sent_at = asyncio.get_running_loop().time()
        renew_after_s = lease_s / 2
        if is_busy:
            renew_after_s = min(renew_after_s, max(BUSY_REPORT_INTERVAL_S, self._load_interval_s))
        # This pause gathers a burst of changes into one message, and is short beside the lease.
        await asyncio.sleep(min(MIN_REPORT_INTERVAL_S, lease_s / 6))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(sent_at + renew_after_s):
                await changes.load_or_record.wait()
                async with asyncio.timeout_at(sent_at + self._load_interval_s):
                    await changes.record.wait()


class BootstrapWatcher(_BootstrapClient):
    """Keeps a copy of the bootstrap's list, which stays as it is while the bootstrap is away."""

    def __init__(
        self,
        address: str,
        credentials: ClusterCredentials,
        on_change: Callable[[str, WorkerRecord | None], None],
        role: Role.ValueType = Role.ROLE_UNSPECIFIED,
        on_load: Callable[[str, WorkerStatus], None] | None = None,
    ) -> None:
        """`on_change` gets an incarnation and its record, or None once that worker has left."""
        super().__init__(address, credentials)
        self._on_change = on_change
        self._on_load = on_load
        self._role = role
        self.records: dict[str, WorkerRecord] = {}
        self._unconfirmed: set[str] = set()
        """The workers from an earlier stream that the current stream has not yet listed."""

    async def run(self) -> NoReturn:
        await self._keep_streaming(self._watch)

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
                if sweep is None:
                    loop = asyncio.get_running_loop()
                    sweep = loop.call_later(update.lease_s, self._drop_unconfirmed)
        finally:
            call.cancel()
            if sweep:
                sweep.cancel()
            # Loads are cleared, since an old one would mislead routing.
            self._apply(WatchResponse(loads=dict.fromkeys(self.records, WorkerStatus())))

    def _drop_unconfirmed(self) -> None:
        self._apply(WatchResponse(departed=sorted(self._unconfirmed)))

    def _apply(self, update: WatchResponse) -> None:
        changes: dict[str, WorkerRecord | None] = {}
        for record in update.workers:
            try:
                check_record(record)
            except RequestError as error:
                log.warning("ignoring a worker that the bootstrap lists: %s", error)
                continue
            self.records[record.info.incarnation] = record
            changes[record.info.incarnation] = record
        for incarnation in update.departed:
            if self.records.pop(incarnation, None):
                changes[incarnation] = None
        self._unconfirmed -= changes.keys()
        for incarnation, changed in changes.items():
            self._on_change(incarnation, changed)
        if self._on_load:
            for incarnation, load in update.loads.items():
                self._on_load(incarnation, load)
