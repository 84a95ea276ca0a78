"""The decode worker's gRPC end: one `Prefill` call, which fills the pages reserved for a prompt."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import grpc
from opentelemetry.trace import Span

from pdmesh.errors import Code, RequestError
from pdmesh.kv_transfer.connection import CompletedRead
from pdmesh.kv_transfer.handshake import PairedPrefill
from pdmesh.kv_transfer.interface import Destination, TransferStats
from pdmesh.kv_transfer.protocol.receiver import Receiver, Timeouts
from pdmesh.kv_transfer.protocol.states import (
    HANDOFF_METHOD,
    HandoffError,
    Phase,
    latest_from_tokens,
)
from pdmesh.kv_transfer.receiving import ReceiveDriver
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.rpc.status import request_error_of
from pdmesh.telemetry import tracing
from pdmesh.v1.prefill_pb2 import OpenHandoff, PrefillRequest
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from pdmesh.v1.sampling_pb2 import Token


class DeclinedError(HandoffError):
    """The prefill worker didn't take the request: it is full, draining or restarted."""

    def __init__(self, refused: RequestError) -> None:
        super().__init__(str(refused))
        self.code = refused.code


class FirstToken(NamedTuple):
    """The answer's first token, and what is then known of the prefill. Times are monotonic."""

    token: Token
    cached_tokens: int
    """The prompt tokens that the prefill worker found in its prefix cache."""
    opened_at: float
    admitted_at: float
    """When the prompt left the prefill worker's queue."""


@dataclass(frozen=True)
class ReceiverConfig:
    """What all of a decode worker's handoffs have in common."""

    incarnation: str
    vocab_size: int
    timeouts: Timeouts
    stats: TransferStats


class IncomingHandoff:
    def __init__(
        self,
        config: ReceiverConfig,
        prefill: PairedPrefill,
        prefill_left: asyncio.Future[None],
        replica: TransferReplica,
        on_read: Callable[[CompletedRead], object] = lambda read: None,
    ) -> None:
        self._config = config
        self._prefill = prefill
        self._prefill_left = prefill_left
        self._replica = replica
        self._on_read = on_read
        self._outbox: asyncio.Queue[PrefillRequest | None] = asyncio.Queue()
        self.has_stuck_read = False
        """Whether the handoff ended while a read was under way."""

    async def receive(
        self,
        prompt: OpenHandoff,
        destination: Destination,
        on_first_token: Callable[[FirstToken], Awaitable[bool]],
        parent: Span,
        needs_kv: bool = True,
    ) -> None:
        """Fills the destination's pages, unless `on_first_token` says that they aren't needed.

        `prompt` has the request's own fields; those of the pairing are added here. If this raises,
        the pages must not be used. Nor may they without `needs_kv`, which is for an answer that is
        known to end at its first token.
        """
        if self._prefill_left.done():
            raise HandoffError("the prefill worker left")
        connection = self._prefill.connection
        from_tokens = destination.from_tokens
        if not needs_kv:
            from_tokens = latest_from_tokens(connection.plan, len(prompt.token_ids))
        self._open(prompt, from_tokens)
        opened_at = time.monotonic()
        receiver = Receiver(
            connection.plan,
            destination.pages,
            len(prompt.token_ids),
            from_tokens,
            self._config.vocab_size,
            self._config.timeouts,
            opened_at,
        )

        def on_token(token: Token) -> Awaitable[bool]:
            admitted_at = min(opened_at + max(0.0, receiver.queued_s), time.monotonic())
            return on_first_token(FirstToken(token, receiver.cached_tokens, opened_at, admitted_at))

        info = self._prefill.info
        attributes = {"pdmesh.prefill_worker": info.id}
        with tracing.rpc_client_span(HANDOFF_METHOD, parent, info.address, attributes) as span:
            driver = ReceiveDriver(receiver, connection, self._replica, span, self._count_read)
            stub = PrefillStub(self._prefill.channel)
            call = stub.Prefill(self._requests(), metadata=tracing.to_metadata(span))
            try:
                with self._replica.pacer.prefaulting(destination.pages):
                    send = self._outbox.put_nowait
                    await driver.run(aiter(call), send, on_token, self._prefill_left)
            except grpc.aio.AioRpcError as error:
                raise _translate(error) from error
            finally:
                self._outbox.put_nowait(None)
                if receiver.phase is not Phase.CONFIRMED:
                    call.cancel()
                if stuck := driver.abandon():
                    self.has_stuck_read = True
                    destination.quarantine(stuck.pool, stuck.pages, stuck.ended)

    def _open(self, prompt: OpenHandoff, from_tokens: Sequence[int]) -> None:
        request = PrefillRequest(open=prompt)
        request.open.handshake.CopyFrom(self._prefill.handshake)
        request.open.decode_incarnation = self._config.incarnation
        request.open.from_tokens[:] = from_tokens
        self._outbox.put_nowait(request)

    async def _requests(self) -> AsyncIterator[PrefillRequest]:
        while message := await self._outbox.get():
            yield message

    def _count_read(self, read: CompletedRead) -> None:
        self._config.stats.bytes_received += read.num_bytes
        self._on_read(read)


def _translate(error: grpc.aio.AioRpcError) -> Exception:
    """A HandoffError lets the request try another prefill worker, and a RequestError doesn't."""
    refused = request_error_of(error)
    if refused is None:
        return HandoffError(f"the call failed with {error.code().name}")
    if refused.code in (Code.OVERLOADED, Code.UNAVAILABLE):
        return DeclinedError(refused)
    if refused.field == "grammar":
        return refused
    return HandoffError(str(refused))
