"""Drives a `Receiver`: gives it the peer's messages, and reads the chunks that they announce."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opentelemetry.trace import Span

from pdmesh.kv_transfer.connection import CompletedRead, PeerConnection
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.kv_transfer.protocol.receiver import Receiver
from pdmesh.kv_transfer.protocol.states import Phase
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.telemetry import tracing
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token


class StuckRead(NamedTuple):
    """Reading that outlives its handoff. Bytes can land in these pages until `ended` is done."""

    pool: int
    pages: list[int]
    ended: asyncio.Future[Any]


@dataclass
class _ChunkRead:
    chunk: Chunk
    task: asyncio.Task[str | None] = field(init=False)
    is_on_ranks: bool = False
    """While this is false, the read waits for its turn or pauses, and can be cancelled."""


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
        self._reads: deque[_ChunkRead] = deque()
        """There is one for each chunk in the receiver's `reading`, and in that order."""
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
                oldest_read = self._reads[0].task if self._reads else None
                await self._wait_for_any(self._next_message, peer_left, oldest_read)
                now = time.monotonic()
                first_token = None
                if oldest_read and oldest_read.done():
                    self._reads.popleft()
                    send(receiver.on_read_end(oldest_read.result(), now))
                elif peer_left.done():
                    receiver.fail("the prefill worker left")
                elif self._next_message.done():
                    first_token = receiver.on_message(self._arrived_message(), now)
                    if receiver.phase is Phase.OPEN:
                        self._next_message = asyncio.ensure_future(anext(replies, None))
                else:
                    receiver.check(now)
                while chunk := receiver.start_read(now):
                    read = _ChunkRead(chunk)
                    read.task = asyncio.create_task(self._read_chunk(read))
                    self._reads.append(read)
                if first_token is not None and not await on_first_token(first_token):
                    return
        finally:
            if not self._next_message.cancel() and not self._next_message.cancelled():
                # A failure that came too late to matter is marked as seen, or asyncio would log it.
                self._next_message.exception()

    def abandon(self) -> StuckRead | None:
        """Cancels the reads under way. Where it is too late, the pages must go into quarantine."""
        self._is_abandoned = True
        stuck = []
        for read in self._reads:
            if not read.is_on_ranks:
                read.task.cancel()
            elif not read.task.done():
                stuck.append(read)
        if not stuck:
            return None
        pages = [page for read in stuck for page in read.chunk.destination_pages]
        ended = asyncio.gather(*(read.task for read in stuck), return_exceptions=True)
        return StuckRead(stuck[0].chunk.pool, pages, ended)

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

    async def _read_chunk(self, read: _ChunkRead) -> str | None:
        """Returns why the read failed, if it did."""
        chunk = read.chunk
        pool_plan = self._connection.plan.pool_plans[chunk.pool]
        attributes = _span_attributes(pool_plan, chunk, self._connection.transport)
        try:
            with tracing.span("kv.transfer", self._span, attributes) as span:
                done = await self._read_in_slices(pool_plan, read)
                span.set_attributes(
                    {"pdmesh.kv.ranges": done.num_ranges, "pdmesh.kv.read_s": done.duration_s}
                )
        except TransportError as error:
            return str(error)
        self._on_read(done)
        return None

    async def _read_in_slices(self, pool_plan: PoolPlan, read: _ChunkRead) -> CompletedRead:
        """The replica's pacer may slow the read down, but only while nothing waits for it."""
        pacer = self._replica.pacer
        chunk = read.chunk
        num_bytes = pool_plan.num_bytes(chunk)
        num_ranges = 0
        duration_s = 0.0

        def on_start() -> None:
            read.is_on_ranks = True

        while True:
            rest = None
            if self._receiver.read_can_wait:
                chunk, rest = pacer.next_slice(pool_plan, chunk, num_bytes)
            completed = await self._connection.fetch(self._replica, chunk, on_start)
            num_ranges += completed.num_ranges
            duration_s += completed.duration_s
            if rest is None:
                return CompletedRead(num_bytes, num_ranges, duration_s)
            if self._is_abandoned:
                raise TransportError("the handoff was given up")
            chunk = rest
            read.is_on_ranks = False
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
