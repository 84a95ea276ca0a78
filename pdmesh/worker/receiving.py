"""Drives the decode side of one handoff: talks to the peer, and reads what it announces."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from opentelemetry.trace import Span

from pdmesh.handoff.receiver import Receiver
from pdmesh.handoff.states import Phase
from pdmesh.kv.leg import Leg, Piece
from pdmesh.telemetry import tracing
from pdmesh.transport.base import TransportError
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.connection import Connection
from pdmesh.worker.replica import Replica

SLICE_BYTES, MOST_SLICES, REST_S = 2 << 20, 16, 0.025
"""On a CPU a read takes the answers' cores. One that can wait is spread over several steps."""


@dataclass
class Totals:
    num_bytes: int = 0
    num_ranges: int = 0


class Receiving:
    def __init__(
        self,
        receiver: Receiver,
        connection: Connection,
        replica: Replica,
        totals: Totals,
        span: Span,
        on_transfer: Callable[[float, int], object] = lambda started, num_bytes: None,
        stalls_answers: Callable[[], bool] = lambda: False,
    ) -> None:
        self._stalls_answers = stalls_answers
        self._on_transfer = on_transfer
        self._receiver = receiver
        self._connection = connection
        self._replica = replica
        self._totals = totals
        self._span = span
        self._read: asyncio.Task[str | None] | None = None
        self._read_started = self._is_abandoned = False
        self._heard: asyncio.Future[PrefillResponse | None]

    async def run(
        self,
        replies: AsyncIterator[PrefillResponse],
        send: Callable[[PrefillRequest], object],
        on_first_token: Callable[[Token], Awaitable[bool]],
        peer_left: asyncio.Future[None],
    ) -> None:
        """Runs until the confirmation, or until `on_first_token` says that it needn't go on.

        However it ends, call `abandon` next.
        """
        receiver = self._receiver
        heard = self._heard = asyncio.ensure_future(anext(replies, None))
        try:
            while receiver.phase is Phase.OPEN:
                events: list[asyncio.Future[Any] | None] = [heard, peer_left, self._read]
                await asyncio.wait(
                    filter(None, events),
                    timeout=receiver.deadline - time.monotonic(),
                    return_when=asyncio.FIRST_COMPLETED,
                )
                now, token = time.monotonic(), None
                if self._read and self._read.done():
                    error, self._read = self._read.result(), None
                    send(receiver.on_read_end(error, now))
                elif peer_left.done():
                    receiver.fail("the prefill worker left")
                elif heard.done():
                    if heard.cancelled() or (message := heard.result()) is None:
                        receiver.fail("the prefill worker ended the call without confirming")
                    token = receiver.on_message(message, now)
                    if receiver.phase is Phase.OPEN:
                        heard = self._heard = asyncio.ensure_future(anext(replies, None))
                else:
                    receiver.check(now)
                if piece := receiver.start_read(now):
                    self._read_started = False
                    self._read = asyncio.create_task(self._fetch(piece))
                if token is not None and not await on_first_token(token):
                    return
        finally:
            if not heard.cancel() and not heard.cancelled():
                heard.exception()  # Marks a failure that came too late to matter as seen.

    def abandon(self) -> tuple[Piece, asyncio.Future[Any]] | None:
        """A piece whose read can't be stopped, and that read: its pages can't be freed yet."""
        read, piece, self._is_abandoned = self._read, self._receiver.reading, True
        if read is None or piece is None or read.done():
            return None
        if self._read_started:
            return piece, read
        read.cancel()
        return None

    async def _fetch(self, piece: Piece) -> str | None:
        """Returns why it failed, if it did."""
        leg = self._connection.plan.legs[piece.pool]
        num_bytes = leg.num_bytes(piece)
        attributes: dict[str, str | int] = {
            "pdmesh.start_token": piece.start,
            "pdmesh.end_token": piece.end,
            "pdmesh.kv.bytes": num_bytes,
            "pdmesh.kv.transport": self._connection.transport,
            **_describe(leg),
        }
        try:
            with tracing.span("kv.transfer", self._span, attributes) as span:
                num_ranges, reading_s = await self._read_in_slices(leg, piece)
                span.set_attributes({"pdmesh.kv.ranges": num_ranges, "pdmesh.kv.read_s": reading_s})
        except TransportError as error:
            return str(error)
        self._on_transfer(time.monotonic() - reading_s, num_bytes)
        self._totals.num_bytes += num_bytes
        self._totals.num_ranges += num_ranges
        return None

    async def _read_in_slices(self, leg: Leg, piece: Piece) -> tuple[int, float]:
        """Returns the number of ranges, and the time taken without the waits."""
        slice_bytes = max(SLICE_BYTES, leg.num_bytes(piece) // MOST_SLICES)
        num_ranges, reading_s, started = 0, 0.0, 0.0

        def on_start() -> None:
            nonlocal started
            self._read_started, started = True, time.monotonic()

        while True:
            part, rest = leg.split(piece, slice_bytes) if self._should_rest else (piece, None)
            num_ranges += await self._connection.fetch(self._replica, part, on_start)
            reading_s += time.monotonic() - started
            if rest is None:
                return num_ranges, reading_s
            if self._is_abandoned:
                raise TransportError("the handoff was given up")
            piece, self._read_started = rest, False
            if self._should_rest:
                await asyncio.wait([self._heard], timeout=REST_S)

    @property
    def _should_rest(self) -> bool:
        return self._receiver.is_ahead and self._stalls_answers()


def _describe(leg: Leg) -> dict[str, str | int]:
    return {
        "pdmesh.kv.pool": leg.destinations[0].pools[leg.pool].name,
        "pdmesh.kv.staged": leg.staged,
        "pdmesh.kv.src_geometry": f"{leg.sources[0]} ranks={len(leg.sources)}",
        "pdmesh.kv.dst_geometry": f"{leg.destinations[0]} ranks={len(leg.destinations)}",
    }
