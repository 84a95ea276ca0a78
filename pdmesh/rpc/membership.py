"""The client's side of the bootstrap service: holding a lease, and knowing the others."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import grpc

from pdmesh.rpc.options import CHANNEL_OPTIONS
from pdmesh.v1.bootstrap_pb2 import RegisterRequest, WatchRequest, WatchResponse
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.worker_pb2 import Role, WorkerRecord

log = logging.getLogger(__name__)

RETRY_S = 0.2
MIN_REPORT_INTERVAL_S = 0.05
PATIENCE_S = 3.0


class Registration:
    """Keeps a worker's record at the bootstrap, across the bootstrap's restarts."""

    def __init__(self, address: str, record: Callable[[], WorkerRecord]) -> None:
        self._address = address
        self._record = record
        self._changed = asyncio.Event()

    def touch(self) -> None:
        """Has the record sent again soon."""
        self._changed.set()

    async def run(self) -> None:
        async with grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS) as channel:
            while True:
                try:
                    await asyncio.wait_for(channel.channel_ready(), PATIENCE_S)
                except TimeoutError:
                    log.warning("waiting for the bootstrap at %s; see --bootstrap", self._address)
                    await channel.channel_ready()
                with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                    await self._hold_lease(channel)
                await asyncio.sleep(RETRY_S)

    async def _hold_lease(self, channel: grpc.aio.Channel) -> None:
        call = BootstrapStub(channel).Register()
        call.add_done_callback(lambda _: self.touch())  # The next write then fails.
        try:
            await call.write(RegisterRequest(worker=self._record()))
            lease_s = (await anext(aiter(call))).lease_s
            while True:
                await asyncio.sleep(min(MIN_REPORT_INTERVAL_S, lease_s / 6))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(lease_s / 3):
                        await self._changed.wait()
                self._changed.clear()
                await call.write(RegisterRequest(worker=self._record()))
        finally:
            call.cancel()


class Members:
    """A copy of the bootstrap's list, which stays as it is while the bootstrap is away."""

    def __init__(
        self,
        address: str,
        on_change: Callable[[str, WorkerRecord | None], None],
        role: Role.ValueType = Role.ROLE_UNSPECIFIED,
    ) -> None:
        """`on_change` gets an incarnation and its record, or None once it has left."""
        self._address = address
        self._on_change = on_change
        self._role = role
        self.records: dict[str, WorkerRecord] = {}
        self.synced = asyncio.Event()
        """Set once the first list has arrived."""
        self._unconfirmed: set[str] = set()

    async def run(self) -> None:
        async with grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS) as channel:
            while True:
                with contextlib.suppress(grpc.RpcError):
                    await self._watch(channel)
                await asyncio.sleep(RETRY_S)

    async def _watch(self, channel: grpc.aio.Channel) -> None:
        call = BootstrapStub(channel).Watch(WatchRequest(role=self._role), wait_for_ready=True)
        # A restarted bootstrap starts empty. Workers get one lease to register again.
        self._unconfirmed = set(self.records)
        sweep = None
        try:
            async for update in call:
                self._apply(update)
                self.synced.set()
                sweep = sweep or asyncio.get_running_loop().call_later(
                    update.lease_s, lambda: self._apply(WatchResponse(departed=self._unconfirmed))
                )
        finally:
            call.cancel()
            if sweep:
                sweep.cancel()

    def _apply(self, update: WatchResponse) -> None:
        changes: dict[str, WorkerRecord | None] = {}
        for record in update.workers:
            changes[record.info.incarnation] = self.records[record.info.incarnation] = record
        for incarnation in update.departed:
            if self.records.pop(incarnation, None):
                changes[incarnation] = None
        self._unconfirmed -= changes.keys()
        for incarnation, changed in changes.items():
            self._on_change(incarnation, changed)
