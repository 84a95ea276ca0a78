"""One request on a decode worker: get its prompt's KV from somewhere, then stream tokens."""

import logging
from collections.abc import Awaitable, Callable

from opentelemetry.trace import Span

from pdmesh.engine.engine import Job
from pdmesh.engine.sequence import Kind, Sampling, Sequence
from pdmesh.errors import Code, RequestError
from pdmesh.handoff.negotiation import is_fake
from pdmesh.handoff.receiver import Timeouts
from pdmesh.handoff.states import HandoffError
from pdmesh.telemetry import tracing
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason, Token
from pdmesh.worker import jobs
from pdmesh.worker.worker import Worker

from .handoff import Handoff, PeerBusyError
from .peers import Peers

log = logging.getLogger(__name__)

MAX_HANDOFFS = 3


class Answer:
    """Each attempt is a new sequence, whose prompt includes any token already sent."""

    def __init__(
        self,
        worker: Worker,
        request: DecodeGenerateRequest,
        send: Callable[[DecodeGenerateResponse], Awaitable[None]],
        span: Span,
    ) -> None:
        self._worker = worker
        self._request = request
        self._sampling = Sampling.from_proto(request.sampling)
        self._send = send
        self._span = span
        self._is_fake = is_fake(worker.info)
        self._sent: list[int] = []

    async def write(self, peers: Peers, timeouts: Timeouts) -> DecodeGenerateResponse:
        """Sends all but the last token, which it returns once the pages are free."""
        worker, request = self._worker, self._request
        if self._is_fake:
            sequence = self._sequence(Kind.LOCAL)
            sequence.num_computed = sequence.num_prompt_tokens - 1  # Whatever its pages hold.
            return await self._here(sequence)
        code, reason = Code.UNAVAILABLE, "no prefill worker is available"
        for incarnation in request.prefill_incarnations[:MAX_HANDOFFS]:
            peer = peers.by_incarnation.get(incarnation)
            if peer is None or peer.connection is None:
                continue
            try:
                return await self._through(Handoff(worker, peer, peer.connection, timeouts))
            except HandoffError as error:
                log.warning(
                    "handoff of %s from %s failed: %s", request.request_id, peer.info.id, error
                )
                worker.status.handoffs_failed += 1
                busy = isinstance(error, PeerBusyError)
                code = Code.OVERLOADED if busy else Code.UNAVAILABLE
                reason = "the prefill workers are full" if busy else "the prefill handoff failed"
        if not request.allow_local_prefill:
            raise RequestError(code, f"{reason}, and gateway.local_prefill is never")
        if peers.ever_had_one:  # Otherwise this is the aggregated mode.
            log.warning("computing the prompt of %s here: %s", request.request_id, reason)
            worker.fallbacks["local_prefill"] += 1
        return await self._here(self._sequence(Kind.LOCAL))

    def _sequence(self, kind: Kind) -> Sequence:
        request = self._request
        return Sequence(
            [*request.token_ids, *self._sent],
            self._sampling,
            request.max_tokens - len(self._sent),
            kind,
            frozenset(request.stop_token_ids),
        )

    async def _here(self, sequence: Sequence) -> DecodeGenerateResponse:
        engine = self._worker.least_loaded().engine
        async with jobs.admitted(engine, sequence, "decode.queue", self._span) as job:
            return await self._decode(job)

    async def _through(self, handoff: Handoff) -> DecodeGenerateResponse:
        lane, sequence = self._worker.least_loaded(), self._sequence(Kind.RECEIVED)
        last = DecodeGenerateResponse()

        async def on_first_token(token: Token) -> bool:
            sequence.tokens.append(token.id)
            if sequence.finish_reason:
                last.CopyFrom(self._reply(token, sequence.finish_reason))
            else:
                await self._forward(token)
            return not last.finish_reason

        async with jobs.admitted(lane.engine, sequence, "decode.queue", self._span) as job:
            await handoff.run(self._request.request_id, lane, sequence, on_first_token, self._span)
            if last.finish_reason:
                return last
            lane.engine.resume(sequence)
            return await self._decode(job)

    async def _decode(self, job: Job) -> DecodeGenerateResponse:
        with tracing.span("decode.tokens", self._span) as span:
            while True:
                progress = await job.progress.get()
                jobs.trace_chunk(progress, span)
                if progress.finish_reason:
                    span.set_attribute("gen_ai.usage.output_tokens", len(self._sent) + 1)
                    return self._reply(progress.token, progress.finish_reason)
                if progress.token is not None:
                    await self._forward(progress.token)

    async def _forward(self, token: Token) -> None:
        self._sent.append(token.id)
        await self._send(self._reply(token))

    def _reply(
        self, token: Token | None, reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    ) -> DecodeGenerateResponse:
        return DecodeGenerateResponse(token=token, finish_reason=reason, fake=self._is_fake)
