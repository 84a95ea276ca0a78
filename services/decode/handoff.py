"""One handoff as a gRPC call to a prefill worker."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc
from opentelemetry.trace import Span

from pdmesh.engine.sequence import Sequence
from pdmesh.errors import Code, RequestError
from pdmesh.handoff.receiver import Receiver, Timeouts
from pdmesh.handoff.states import HandoffError, Phase
from pdmesh.rpc.status import refusal
from pdmesh.telemetry import tracing
from pdmesh.v1.prefill_pb2 import OpenHandoff, PrefillRequest
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.connection import Connection
from pdmesh.worker.lanes import Lane
from pdmesh.worker.prefault import prefault
from pdmesh.worker.receiving import Receiving
from pdmesh.worker.worker import Worker

from .peers import Peer
from .stages import Stages

METHOD = "pdmesh.v1.Prefill/Prefill"


class DeclinedError(HandoffError):
    """The prefill worker didn't take the request: it is full, draining or restarted."""

    def __init__(self, refused: RequestError) -> None:
        super().__init__(str(refused))
        self.code = refused.code


class Handoff:
    def __init__(
        self,
        worker: Worker,
        peer: Peer,
        connection: Connection,
        timeouts: Timeouts,
        replica: int | None,
        stages: Stages,
    ) -> None:
        self._stages = stages
        self._worker = worker
        self.peer = peer
        self._connection = connection
        self._timeouts = timeouts
        self._replica = replica
        self.left_a_read = False
        """Whether it ended with a read under way."""
        self._outbox: asyncio.Queue[PrefillRequest | None] = asyncio.Queue()

    async def run(
        self,
        lane: Lane,
        sequence: Sequence,
        on_first_token: Callable[[Token, int], Awaitable[bool]],
        parent: Span,
    ) -> None:
        """Fills the sequence's pages, unless `on_first_token` says that they aren't needed.

        That is also told how much of the prompt the prefill worker had cached.
        """
        worker, peer, connection = self._worker, self.peer, self._connection
        if peer.left.done():
            raise HandoffError("the prefill worker left")
        opening = OpenHandoff(
            request_id=sequence.request_id,
            handshake=peer.handshake,
            decode_incarnation=worker.info.incarnation,
            token_ids=sequence.tokens,
            sampling=sequence.sampling.to_proto(),
            from_tokens=sequence.from_tokens,
            cache_salt=sequence.salt,
            replica=self._replica,
            is_resumed=sequence.is_resumed,
        )
        self._outbox.put_nowait(PrefillRequest(open=opening))
        opened = time.monotonic()
        receiver = Receiver(
            connection.plan,
            sequence.pages,
            sequence.num_prompt_tokens,
            sequence.from_tokens,
            worker.vocab_size,
            self._timeouts,
            opened,
        )

        def on_token(token: Token) -> Awaitable[bool]:
            started = min(opened + max(0.0, receiver.queued_s), time.monotonic())
            self._stages.add("prefill_queue", opened, started, peer.info.id)
            self._stages.add("prefill", started, worker=peer.info.id)
            return on_first_token(token, receiver.cached_tokens)

        def on_transfer(started: float, num_bytes: int) -> None:
            self._stages.add("transfer", started, num_bytes=num_bytes)

        attributes = {"pdmesh.prefill_worker": peer.info.id}
        with (
            tracing.rpc_client_span(METHOD, parent, peer.info.address, attributes) as span,
            peer.contact.in_use() as channel,
        ):
            receiving = Receiving(
                receiver,
                connection,
                lane.replica,
                worker.received,
                span,
                on_transfer,
                lambda: worker.is_on_cpu and bool(lane.engine.answering),
            )
            call = PrefillStub(channel).Prefill(
                self._requests(), metadata=tracing.to_metadata(span)
            )
            prefaulting = (
                asyncio.create_task(prefault(lane, sequence)) if worker.is_on_cpu else None
            )
            try:
                await receiving.run(aiter(call), self._outbox.put_nowait, on_token, peer.left)
            except grpc.aio.AioRpcError as error:
                if (refused := refusal(error)) is None:
                    raise HandoffError(f"the call failed with {error.code().name}") from error
                if refused.code in (Code.OVERLOADED, Code.UNAVAILABLE):
                    raise DeclinedError(refused) from None
                if refused.field == "grammar":  # No other worker would do better.
                    raise refused from None
                raise HandoffError(str(refused)) from None
            finally:
                if prefaulting:
                    prefaulting.cancel()
                self._outbox.put_nowait(None)
                if receiver.phase is not Phase.CONFIRMED:
                    call.cancel()
                if unstoppable := receiving.abandon():
                    piece, read = unstoppable
                    self.left_a_read = True
                    lane.engine.quarantine(
                        sequence, piece.pool, list(piece.destination_pages), read
                    )

    async def _requests(self) -> AsyncIterator[PrefillRequest]:
        while message := await self._outbox.get():
            yield message
