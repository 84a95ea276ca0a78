"""The `Prefill` gRPC service: it has the engine compute each prompt that kv_transfer hands off."""

from dataclasses import dataclass

from opentelemetry.trace import Span

from pdmesh.engine.interface import AdmittedRequest
from pdmesh.engine.request import EngineRequest, RequestKind, next_arrival
from pdmesh.errors import RequestError, invalid
from pdmesh.kv.spans import PageTable
from pdmesh.kv_transfer.interface import PrefillProgress
from pdmesh.kv_transfer.server import HandoffServer, OutgoingHandoff, Requests
from pdmesh.rpc.status import Context, abort
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1 import prefill_pb2_grpc
from pdmesh.v1.prefill_pb2 import HandshakeRequest, HandshakeResponse, OpenHandoff
from pdmesh.worker.lifecycle import Lifecycle
from pdmesh.worker.replicas import ReplicaSet, admit_traced, trace_prompt_chunk


class PrefillServicer(prefill_pb2_grpc.PrefillServicer):
    def __init__(self, handoffs: HandoffServer, replicas: ReplicaSet, lifecycle: Lifecycle) -> None:
        self._handoffs = handoffs
        self._replicas = replicas
        self._lifecycle = lifecycle

    async def Handshake(self, request: HandshakeRequest, context: Context) -> HandshakeResponse:
        try:
            self._lifecycle.check_accepting(request.prefill_incarnation)
            return await self._handoffs.handshake(request)
        except RequestError as error:
            await abort(context, error)

    async def Prefill(self, request_iterator: Requests, context: Context) -> None:  # type: ignore[override]
        try:
            async with self._handoffs.accept(request_iterator, context, self._check) as handoff:
                with self._lifecycle.call():
                    await self._compute_and_send(handoff)
        except RequestError as error:
            await abort(context, error)

    def _check(self, opening: OpenHandoff) -> None:
        self._lifecycle.check_accepting(opening.handshake.prefill_incarnation)
        self._replicas.check_prompt(opening.token_ids)
        if opening.sampling.answer_start > len(opening.token_ids):
            raise invalid("sampling.answer_start", "is beyond the prompt")

    async def _compute_and_send(self, handoff: OutgoingHandoff) -> None:
        opening = handoff.opening
        request = EngineRequest(
            list(opening.token_ids),
            SamplingParams.from_proto(opening.sampling),
            max_new_tokens=1,
            kind=RequestKind.SENT,
            cache_salt=opening.cache_salt,
            request_id=opening.request_id,
            arrival=next_arrival(opening.is_resumed),
            priority=opening.priority,
            tenant=opening.tenant,
            is_resumed=opening.is_resumed,
            peer=handoff.peer,
            from_tokens=handoff.from_tokens,
        )
        replica = self._replicas.choose(opening.replica if opening.HasField("replica") else None)
        await self._replicas.prepare_sampling(request.sampling, replica)
        self._lifecycle.established = True
        async with admit_traced(replica, request, "prefill.queue", handoff.span) as admitted:
            await handoff.send(_TracedPrompt(admitted, handoff.span), replica.transfer)


@dataclass(frozen=True)
class _TracedPrompt:
    """An admitted prompt as its handoff's `Source`. Each computed chunk gets a span."""

    admitted: AdmittedRequest
    span: Span

    @property
    def pages(self) -> PageTable:
        return self.admitted.pages

    @property
    def num_cached(self) -> int:
        return self.admitted.num_cached

    async def progress(self) -> PrefillProgress:
        step = await self.admitted.progress()
        trace_prompt_chunk(step, self.span)
        return PrefillProgress(step.end, step.tokens[0] if step.tokens else None)
