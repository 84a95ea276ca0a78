"""Drives the prefill side of one handoff: prepares its pieces, and talks to the peer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from opentelemetry.trace import Span

from pdmesh.handoff.sender import Sender
from pdmesh.handoff.states import Phase
from pdmesh.kv.leg import Piece
from pdmesh.kv.plan import Plan
from pdmesh.telemetry import tracing
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.replica import Replica


class Sending:
    def __init__(self, sender: Sender, plan: Plan, replica: Replica, peer: str, span: Span) -> None:
        self._sender = sender
        self._plan = plan
        self._replica = replica
        self._peer = peer
        self._span = span
        self._staged: list[int] = []
        """Offsets of the staging that it holds, oldest first."""

    async def run(
        self,
        progress: Callable[[], Awaitable[tuple[int, Token | None]]],
        requests: AsyncIterator[PrefillRequest],
        send: Callable[[PrefillResponse], Awaitable[None]],
    ) -> None:
        """`progress` waits for a step, and gives the tokens computed and any first token."""
        sender = self._sender
        computed = asyncio.ensure_future(progress())
        heard = asyncio.ensure_future(anext(requests, None))
        prepared: asyncio.Future[Piece] | None = None
        try:
            while sender.phase is Phase.OPEN:
                if prepared is None and (piece := sender.next_piece()):
                    prepared = asyncio.ensure_future(self._prepare(piece))
                events: list[asyncio.Future[Any] | None] = [computed, heard, prepared]
                await asyncio.wait(
                    filter(None, events),
                    timeout=sender.deadline and sender.deadline - time.monotonic(),
                    return_when=asyncio.FIRST_COMPLETED,
                )
                now, replies = time.monotonic(), []
                sender.check(now)
                if prepared and prepared.done():
                    replies, prepared = sender.announce(prepared.result(), now), None
                elif computed.done():
                    replies = sender.on_computed(*computed.result(), now)
                    computed = asyncio.ensure_future(progress())
                elif heard.done():
                    if (message := heard.result()) is None:
                        return  # The decode worker no longer wants it.
                    replies = sender.on_message(message, now)
                    if self._plan.legs[message.read.pool].staged:
                        self._replica.staging.release(self._staged.pop(0))
                    heard = asyncio.ensure_future(anext(requests, None))
                for reply in replies:
                    await send(reply)
        finally:
            computed.cancel()
            heard.cancel()
            if prepared:
                prepared.cancel()
            for offset in self._staged:
                self._replica.staging.release(offset)

    async def _prepare(self, piece: Piece) -> Piece:
        leg, replica = self._plan.legs[piece.pool], self._replica
        piece = replace(piece, source_replica=replica.index)
        if not (leg.staged or leg.checksums):
            return piece
        attributes = {"pdmesh.start_token": piece.start, "pdmesh.end_token": piece.end}
        with tracing.span("kv.prepare", self._span, attributes):
            if leg.staged:
                size = leg.packing.page_bytes * leg.num_pages(piece)
                self._staged.append(await replica.staging.acquire(size, self._peer))
                piece = replace(piece, source_staging=self._staged[-1])
            by_rank = await replica.on_all("mover.prepare", leg, piece)
        summed = leg.routes if leg.checksums else []
        return replace(piece, checksums=[by_rank[route.source][route] for route in summed])
