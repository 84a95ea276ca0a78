"""Drives the receiving side of one handoff over gRPC and a transport."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import grpc
from opentelemetry.trace import Span, SpanKind

from pdmesh.engine.sequence import Sequence
from pdmesh.errors import Code
from pdmesh.handoff.receiver import Read, Receiver, Timeouts
from pdmesh.handoff.states import HandoffError, Phase
from pdmesh.rpc.status import refusal
from pdmesh.telemetry import tracing
from pdmesh.transport.base import Link
from pdmesh.v1.prefill_pb2 import OpenHandoff, PrefillRequest
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.worker import Worker

from .peers import Peer


class PeerBusyError(HandoffError):
    """The prefill worker's queue is full."""


@dataclass(frozen=True)
class Transfer:
    read: Read
    submitted: Future[None]
    ended: asyncio.Future[None]


class Handoff:
    def __init__(
        self, worker: Worker, peer: Peer, link: Link, sequence: Sequence, timeouts: Timeouts
    ) -> None:
        self._worker = worker
        self._peer = peer
        self._link = link
        self._sequence = sequence
        self._receiver = Receiver(
            worker.geometry,
            sequence.pages,
            sequence.num_prompt_tokens,
            worker.vocab_size,
            timeouts,
            time.monotonic(),
        )
        self._outbox: asyncio.Queue[PrefillRequest | None] = asyncio.Queue()
        self._transfer: Transfer | None = None

    async def run(
        self, request_id: str, forward: Callable[[Token], Awaitable[None]], parent: Span
    ) -> Token | None:
        """Fills the sequence's pages, and appends and forwards its first token.

        If that token ends the answer it is returned instead, and the KV is no longer wanted.
        """
        opening = OpenHandoff(
            request_id=request_id,
            prefill_incarnation=self._peer.info.incarnation,
            decode_incarnation=self._worker.info.incarnation,
            token_ids=self._sequence.tokens,
            sampling=self._sequence.sampling.to_proto(),
        )
        self._outbox.put_nowait(PrefillRequest(open=opening))
        attributes = {"pdmesh.prefill_worker": self._peer.info.id}
        with tracing.span("decode.handoff", parent, attributes, SpanKind.CLIENT) as span:
            try:
                return await self._exchange(forward, span)
            except grpc.aio.AioRpcError as error:
                if (refused := refusal(error)) is None:
                    raise HandoffError(f"the call failed with {error.code().name}") from error
                kind = PeerBusyError if refused.code is Code.OVERLOADED else HandoffError
                raise kind(str(refused)) from None
            finally:
                self._outbox.put_nowait(None)
                self._abandon_transfer()

    async def _requests(self) -> AsyncIterator[PrefillRequest]:
        while message := await self._outbox.get():
            yield message

    async def _exchange(
        self, forward: Callable[[Token], Awaitable[None]], span: Span
    ) -> Token | None:
        receiver, left = self._receiver, self._peer.left
        if left.done():
            receiver.fail("the prefill worker left")
        call = self._peer.stub.Prefill(self._requests(), metadata=tracing.to_metadata(span))
        replies = aiter(call)
        heard = asyncio.ensure_future(anext(replies, None))
        try:
            while receiver.phase is Phase.OPEN:
                events: list[asyncio.Future[Any]] = [heard, left]
                await asyncio.wait(
                    events + ([self._transfer.ended] if self._transfer else []),
                    timeout=receiver.deadline - time.monotonic(),
                    return_when=asyncio.FIRST_COMPLETED,
                )
                now, token = time.monotonic(), None
                if self._transfer and self._transfer.ended.done():
                    self._end_transfer(self._transfer, now)
                elif left.done():
                    receiver.fail("the prefill worker left")
                elif heard.done():
                    if (message := heard.result()) is None:
                        receiver.fail("the prefill worker ended the call without confirming")
                    token = receiver.on_message(message, now)
                    heard = asyncio.ensure_future(anext(replies, None))
                else:
                    receiver.check(now)
                if read := receiver.start_read(now):
                    self._start_transfer(read, span)
                if token is not None:
                    self._sequence.tokens.append(token.id)
                    if self._sequence.finish_reason:
                        return token
                    await forward(token)
            return None
        finally:
            heard.add_done_callback(lambda _: heard.cancelled() or heard.exception())
            if receiver.phase is not Phase.CONFIRMED:
                call.cancel()

    def _start_transfer(self, read: Read, parent: Span) -> None:
        num_bytes = sum(ranges.num_bytes for ranges in read.ranges)
        attributes: dict[str, str | int] = {
            "pdmesh.start_token": read.start_token,
            "pdmesh.end_token": read.end_token,
            "pdmesh.kv.bytes": num_bytes,
            "pdmesh.kv.ranges": sum(map(len, read.ranges)),
            "pdmesh.kv.transport": self._link.transport,
            "pdmesh.kv.src_geometry": str(self._peer.geometry),
            "pdmesh.kv.dst_geometry": str(self._worker.geometry),
        }
        span = tracing.start_span("kv.transfer", parent, attributes)

        def record(ended: asyncio.Future[None]) -> None:
            if not ended.cancelled():
                if error := ended.exception():
                    tracing.mark_failed(span, error)
                else:
                    self._worker.status.kv_bytes_received += num_bytes
            span.end()

        submitted = self._link.read(read.ranges)
        self._transfer = Transfer(read, submitted, asyncio.wrap_future(submitted))
        self._transfer.ended.add_done_callback(record)

    def _end_transfer(self, transfer: Transfer, now: float) -> None:
        self._transfer = None
        error = transfer.ended.exception()
        self._outbox.put_nowait(self._receiver.on_read_end(str(error) if error else None, now))

    def _abandon_transfer(self) -> None:
        """A read that has begun can't be stopped, so its pages can't be freed yet."""
        transfer = self._transfer
        if transfer and not (transfer.submitted.cancel() or transfer.submitted.done()):
            self._worker.engine.quarantine(self._sequence, transfer.read.pages, transfer.ended)
