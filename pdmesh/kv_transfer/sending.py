"""Drives a `Sender`: gives it the engine's progress and the peer's messages, and packs chunks."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from opentelemetry.trace import Span

from pdmesh.kv_transfer.interface import PrefillProgress
from pdmesh.kv_transfer.plan.pool_plan import Chunk
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol.sender import Sender
from pdmesh.kv_transfer.protocol.states import Phase
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.rpc.ranks import wait_for_all
from pdmesh.telemetry import tracing
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse


class SendDriver:
    def __init__(
        self, sender: Sender, plan: TransferPlan, replica: TransferReplica, peer: str, span: Span
    ) -> None:
        """Staging is charged to the quota of `peer`."""
        self._sender = sender
        self._plan = plan
        self._replica = replica
        self._peer = peer
        self._span = span
        self._staging_offsets: deque[int] = deque()
        """The staging that this handoff holds, oldest first."""

    async def run(
        self,
        progress: Callable[[], Awaitable[PrefillProgress]],
        requests: AsyncIterator[PrefillRequest],
        send: Callable[[PrefillResponse], Awaitable[None]],
    ) -> None:
        """Returns once the handoff is confirmed, or the decode worker no longer wants it."""
        sender = self._sender
        next_step = asyncio.ensure_future(progress())
        next_message = asyncio.ensure_future(anext(requests, None))
        preparing: asyncio.Future[Chunk] | None = None
        try:
            while sender.phase is Phase.OPEN:
                if preparing is None and (chunk := sender.next_chunk()):
                    preparing = asyncio.ensure_future(self._prepare(chunk))
                await self._wait_for_any(next_step, next_message, preparing)
                now = time.monotonic()
                sender.check(now)
                replies = []
                if preparing and preparing.done():
                    replies = sender.announce(preparing.result(), now)
                    preparing = None
                elif next_step.done():
                    num_computed, first_token = next_step.result()
                    replies = sender.on_computed(num_computed, first_token, now)
                    next_step = asyncio.ensure_future(progress())
                elif next_message.done():
                    if (message := next_message.result()) is None:
                        return
                    replies = sender.on_message(message, now)
                    if self._plan.pool_plans[message.read.pool].staged:
                        self._replica.staging.release(self._staging_offsets.popleft())
                    next_message = asyncio.ensure_future(anext(requests, None))
                for reply in replies:
                    await send(reply)
        finally:
            next_step.cancel()
            next_message.cancel()
            if preparing:
                preparing.cancel()
            for offset in self._staging_offsets:
                self._replica.staging.release(offset)

    async def _wait_for_any(self, *events: asyncio.Future[Any] | None) -> None:
        """Waits no longer than the sender's deadline."""
        deadline = self._sender.deadline
        await asyncio.wait(
            filter(None, events),
            timeout=None if deadline is None else deadline - time.monotonic(),
            return_when=asyncio.FIRST_COMPLETED,
        )

    async def _prepare(self, chunk: Chunk) -> Chunk:
        """Has the ranks pack and checksum the chunk, where the plan asks for that."""
        pool_plan = self._plan.pool_plans[chunk.pool]
        replica = self._replica
        chunk = replace(chunk, source_replica=replica.index)
        if not (pool_plan.staged or pool_plan.checksums):
            return chunk
        attributes = {"pdmesh.start_token": chunk.start, "pdmesh.end_token": chunk.end}
        with tracing.span("kv.prepare", self._span, attributes):
            if pool_plan.staged:
                num_bytes = pool_plan.source_staging_layout.page_bytes * pool_plan.num_pages(chunk)
                offset = await replica.staging.acquire(num_bytes, self._peer)
                self._staging_offsets.append(offset)
                chunk = replace(chunk, source_staging=offset)
            by_rank = await wait_for_all(rank.prepare(pool_plan, chunk) for rank in replica.ranks)
        if not pool_plan.checksums:
            return chunk
        checksums = [by_rank[route.source][route] for route in pool_plan.routes]
        return replace(chunk, checksums=checksums)
