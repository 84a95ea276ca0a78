"""Drives a `Receiver`: gives it the peer's messages, and reads the chunks that they announce."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple

from opentelemetry.trace import Span

from pdmesh.kv_transfer.connection import PeerConnection
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.kv_transfer.protocol.receiver import Receiver
from pdmesh.kv_transfer.protocol.states import Phase
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.telemetry import tracing
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token


class CompletedRead(NamedTuple):
    num_bytes: int
    num_ranges: int
    duration_s: float
    """The time spent reading, without the waits before and between the chunk's slices."""


class StuckRead(NamedTuple):
    """A read that outlives its handoff. Its bytes can land until `ended` is done."""

    chunk: Chunk
    ended: asyncio.Future[Any]


class ReceiveDriver:
    def __init__(
        self,
        receiver: Receiver,
        connection: PeerConnection,
        replica: TransferReplica,
        span: Span,
        on_read: Callable[[CompletedRead], object],
    ) -> None:
        self._receiver = receiver
        self._connection = connection
        self._replica = replica
        self._span = span
        self._on_read = on_read
        self._read: asyncio.Task[str | None] | None = None
        self._read_is_on_ranks = False
        """While this is false, the read waits for its turn or pauses, and can be cancelled."""
        self._is_abandoned = False
        self._next_message: asyncio.Future[PrefillResponse | None]

    async def run(
        self,
        replies: AsyncIterator[PrefillResponse],
        send: Callable[[PrefillRequest], object],
        on_first_token: Callable[[Token], Awaitable[bool]],
        peer_left: asyncio.Future[None],
    ) -> None:
        """Runs until the confirmation, or until `on_first_token` says that no KV is needed.

        However it ends, call `abandon` next.
        """
        receiver = self._receiver
        self._next_message = asyncio.ensure_future(anext(replies, None))
        try:
            while receiver.phase is Phase.OPEN:
                await self._wait_for_any(self._next_message, peer_left, self._read)
                now = time.monotonic()
                first_token = None
                if self._read and self._read.done():
                    error = self._read.result()
                    self._read = None
                    send(receiver.on_read_end(error, now))
                elif peer_left.done():
                    receiver.fail("the prefill worker left")
                elif self._next_message.done():
                    first_token = receiver.on_message(self._arrived_message(), now)
                    if receiver.phase is Phase.OPEN:
                        self._next_message = asyncio.ensure_future(anext(replies, None))
                else:
                    receiver.check(now)
                if chunk := receiver.start_read(now):
                    self._read_is_on_ranks = False
                    self._read = asyncio.create_task(self._read_chunk(chunk))
                if first_token is not None and not await on_first_token(first_token):
                    return
        finally:
            if not self._next_message.cancel() and not self._next_message.cancelled():
                # A failure that came too late to matter is marked as seen, or asyncio would log it.
                self._next_message.exception()

    def abandon(self) -> StuckRead | None:
        """Cancels the read under way. If that is too late, its pages must go into quarantine."""
        self._is_abandoned = True
        chunk = self._receiver.reading
        if self._read is None or chunk is None or self._read.done():
            return None
        if self._read_is_on_ranks:
            return StuckRead(chunk, self._read)
        self._read.cancel()
        return None

    async def _wait_for_any(self, *events: asyncio.Future[Any] | None) -> None:
        """Waits no longer than the receiver's deadline."""
        await asyncio.wait(
            filter(None, events),
            timeout=self._receiver.deadline - time.monotonic(),
            return_when=asyncio.FIRST_COMPLETED,
        )

    def _arrived_message(self) -> PrefillResponse:
        if self._next_message.cancelled() or (message := self._next_message.result()) is None:
            self._receiver.fail("the prefill worker ended the call without confirming")
        return message

    async def _read_chunk(self, chunk: Chunk) -> str | None:
        """Returns why the read failed, if it did."""
        pool_plan = self._connection.plan.pool_plans[chunk.pool]
        attributes = _span_attributes(pool_plan, chunk, self._connection.transport)
        try:
            with tracing.span("kv.transfer", self._span, attributes) as span:
                read = await self._read_in_slices(pool_plan, chunk)
                span.set_attributes(
                    {"pdmesh.kv.ranges": read.num_ranges, "pdmesh.kv.read_s": read.duration_s}
                )
        except TransportError as error:
            return str(error)
        self._on_read(read)
        return None

    async def _read_in_slices(self, pool_plan: PoolPlan, chunk: Chunk) -> CompletedRead:
        """The replica's pacer may slow the read down, but only while nothing waits for it."""
        pacer = self._replica.pacer
        num_bytes = pool_plan.num_bytes(chunk)
        num_ranges = 0
        duration_s = 0.0
        started = 0.0

        def on_start() -> None:
            nonlocal started
            started = time.monotonic()
            self._read_is_on_ranks = True

        while True:
            rest = None
            if self._receiver.read_can_wait:
                chunk, rest = pacer.next_slice(pool_plan, chunk, num_bytes)
            num_ranges += await self._connection.fetch(self._replica, chunk, on_start)
            duration_s += time.monotonic() - started
            if rest is None:
                return CompletedRead(num_bytes, num_ranges, duration_s)
            if self._is_abandoned:
                raise TransportError("the handoff was given up")
            chunk = rest
            self._read_is_on_ranks = False
            if self._receiver.read_can_wait:
                await pacer.pause(self._next_message)


def _span_attributes(pool_plan: PoolPlan, chunk: Chunk, transport: str) -> dict[str, str | int]:
    sources = pool_plan.sources
    destinations = pool_plan.destinations
    return {
        "pdmesh.start_token": chunk.start,
        "pdmesh.end_token": chunk.end,
        "pdmesh.kv.bytes": pool_plan.num_bytes(chunk),
        "pdmesh.kv.transport": transport,
        "pdmesh.kv.pool": destinations[0].pools[pool_plan.pool].name,
        "pdmesh.kv.staged": pool_plan.staged,
        "pdmesh.kv.src_geometry": f"{sources[0]} ranks={len(sources)}",
        "pdmesh.kv.dst_geometry": f"{destinations[0]} ranks={len(destinations)}",
    }
