"""One request on a decode worker: get its prompt's KV from somewhere, then stream tokens."""

import logging
import time
from dataclasses import dataclass, replace

from opentelemetry.trace import Span

from pdmesh.engine.engine import Job, RetractedError
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.sequence import Kind, Sequence, next_arrival
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.handoff.pairings import is_fake
from pdmesh.handoff.receiver import Timeouts
from pdmesh.handoff.states import HandoffError
from pdmesh.telemetry import tracing
from pdmesh.v1.decode_pb2 import (
    LOCAL_PREFILL_AUTO,
    DecodeGenerateRequest,
    DecodeGenerateResponse,
    PrefillChoice,
)
from pdmesh.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason, Token
from pdmesh.worker import jobs
from pdmesh.worker.worker import Worker

from .feeds import Outlet
from .handoff import DeclinedError, Handoff
from .peers import Peer, Peers
from .stages import Stages

log = logging.getLogger(__name__)

MAX_HANDOFFS = 3
DELAY_WEIGHT = 0.25
"""What a prompt's delay to each other request here counts. At zero, prefill would often idle."""


@dataclass(frozen=True)
class Sources:
    """Where a worker's prompts can come from."""

    peers: Peers
    timeouts: Timeouts
    short_prompt_tokens: int
    hold_first_token: bool


class Answer:
    """Each attempt is a new sequence, whose prompt includes any token already sent."""

    def __init__(
        self,
        worker: Worker,
        sources: Sources,
        request: DecodeGenerateRequest,
        outlet: Outlet,
        span: Span,
    ) -> None:
        self._worker = worker
        self._sources = sources
        self._request = request
        self._sampling = replace(
            Sampling.from_proto(request.sampling), answer_start=len(request.token_ids)
        )
        self._stages = Stages(worker.info.id)
        self._outlet = outlet
        self._span = span
        self._lane = worker.lane(request.replica if request.HasField("replica") else None)
        self._is_fake = is_fake(worker.info)
        self._arrival = next_arrival(request.is_resumed)
        self._cached_tokens = 0
        self._has_failed = False
        self._sent = list(request.answer_token_ids)
        self._is_resumed = request.is_resumed
        self._retries_left = (
            request.max_retries if request.HasField("max_retries") else MAX_HANDOFFS
        )

    async def write(self) -> DecodeGenerateResponse:
        """Sends all but the last token, which it returns once the pages are free."""
        if self._is_fake and self._sampling.score_prompt:
            raise invalid("echo", "a worker with the fake transport never reads the prompt")
        await self._worker.prepare_sampling(self._sampling, self._lane)
        while True:
            try:
                return await self._attempt()
            except RetractedError:
                self._is_resumed = True
                self._span.add_event("retracted", {"pdmesh.tokens_sent": len(self._sent)})

    async def _attempt(self) -> DecodeGenerateResponse:
        worker, request, peers = self._worker, self._request, self._sources.peers
        local = self._sequence(Kind.LOCAL)
        if self._is_fake:
            local.num_computed = local.num_prompt_tokens - 1  # Whatever its pages hold.
            return await self._here(local)
        local.is_paced = request.local_prefill == LOCAL_PREFILL_AUTO and peers.ever_had_one
        if local.is_paced and request.prefills and self._is_faster_here(local, request.prefills[0]):
            return await self._here(local)
        code, reason, outgrown = Code.UNAVAILABLE, "no prefill worker is available", False
        for choice in request.prefills[:MAX_HANDOFFS]:
            peer = peers.by_incarnation.get(choice.incarnation)
            if peer is None or peer.connection is None or not peer.is_usable:
                continue
            if request.local_prefill and self._has_failed and not self._retries_left:
                break  # The last try goes to the way that needs no transfer.
            if self._sent and len(request.token_ids) + len(self._sent) > peer.info.context_length:
                outgrown, reason = True, "with its answer so far it is too long for prefill"
                continue
            replica = choice.replica if choice.HasField("replica") else None
            handoff = Handoff(
                worker, peer, peer.connection, self._sources.timeouts, replica, self._stages
            )
            try:
                return await self._through(handoff)
            except DeclinedError as error:
                code = error.code
                if code is Code.OVERLOADED:
                    reason = "the prefill workers are full"
            except HandoffError as error:
                log.warning(
                    "handoff of %s from %s failed: %s", request.request_id, peer.info.id, error
                )
                worker.status.handoffs_failed += 1
                peers.on_failure(peer, str(error), handoff.left_a_read)
                code, reason = Code.UNAVAILABLE, "the prefill handoff failed"
                await self._spend_retry(peer)
        if not (request.local_prefill or outgrown):
            raise RequestError(code, f"{reason}, and gateway.local_prefill is never")
        if peers.ever_had_one:  # Otherwise this is the aggregated mode.
            log.warning("computing the prompt of %s here: %s", request.request_id, reason)
            worker.fallbacks["local_prefill"] += 1
        return await self._here(self._sequence(Kind.LOCAL, local.is_paced))

    async def _spend_retry(self, peer: Peer) -> None:
        """The gateway keeps the count too, since this worker may be the next to fail."""
        self._has_failed = self._is_resumed = True
        self._retries_left -= 1
        if self._request.HasField("max_retries"):
            await self._outlet.send(DecodeGenerateResponse(failed_prefill=peer.info.incarnation))
        if self._retries_left < 0:
            raise RequestError(Code.ABORTED, "the prefill handoff failed too often")

    def _is_faster_here(self, sequence: Sequence, best: PrefillChoice) -> bool:
        """Times are in prompt tokens, as if both workers were equally fast."""
        engine, short = self._lane.engine, self._sources.short_prompt_tokens
        scheduler = engine.scheduler
        cached = scheduler.tables.cached_prefix(sequence)[0] * scheduler.geometry.page_size
        lacking = sequence.num_prompt_tokens - cached
        here = lacking + scheduler.prompt_tokens_pending
        if here <= short and (lacking < best.uncached_tokens or not engine.num_requests):
            return True
        # Until its first token, the gateway counts a prompt as prefill's, wherever it is computed.
        queued = scheduler.admitted + scheduler.waiting
        taken = sum(s.num_prompt_tokens - s.num_cached for s in queued if s.prompt_tokens_pending)
        there = max(0, best.backlog_tokens - taken) + best.uncached_tokens
        others_delay = DELAY_WEIGHT * engine.num_requests * lacking
        return here < engine.spare_share * (there - short - others_delay)

    def _sequence(self, kind: Kind, is_paced: bool = False) -> Sequence:
        request = self._request
        return Sequence(
            [*request.token_ids, *self._sent],
            self._sampling,
            request.max_tokens - len(self._sent),
            kind,
            frozenset(request.stop_token_ids),
            salt=request.cache_salt,
            request_id=request.request_id,
            arrival=self._arrival,
            is_resumed=self._is_resumed,
            is_paced=is_paced,
        )

    async def _here(self, sequence: Sequence) -> DecodeGenerateResponse:
        queued = time.monotonic()
        async with jobs.admitted(self._lane.engine, sequence, "decode.queue", self._span) as job:
            self._stages.add("queue", queued)
            self._note_cached(sequence.num_cached)
            return await self._decode(job)

    def _note_cached(self, num_tokens: int) -> None:
        """Only the attempt that yields the first token counts. A later one finds its own work."""
        if not self._sent:
            self._cached_tokens = num_tokens

    async def _through(self, handoff: Handoff) -> DecodeGenerateResponse:
        lane, sequence = self._lane, self._sequence(Kind.RECEIVED)
        last, held = DecodeGenerateResponse(), list[Token]()

        async def send(token: Token) -> None:
            self._sent.append(token.id)
            await self._outlet.send(self._reply(token))

        async def on_first_token(token: Token, cached_tokens: int) -> bool:
            self._note_cached(cached_tokens)
            sequence.tokens.append(token.id)
            if sequence.finish_reason:
                last.CopyFrom(self._reply(token, sequence.finish_reason))
            elif self._sources.hold_first_token and lane.engine.answering and not self._sent:
                held.append(token)
            else:
                await send(token)
            return not last.finish_reason

        queued = time.monotonic()
        async with jobs.admitted(lane.engine, sequence, "decode.queue", self._span) as job:
            self._stages.add("queue", queued)
            await handoff.run(lane, sequence, on_first_token, self._span)
            if last.finish_reason:
                return last
            handoff.peer.breaker.on_success()
            lane.engine.resume(sequence)
            if held:
                await lane.engine.await_turn(sequence)
                await send(*held)
            return await self._decode(job)

    async def _decode(self, job: Job) -> DecodeGenerateResponse:
        span, checked, accepted = tracing.start_span("decode.tokens", self._span), 0, 0
        started = time.monotonic()
        try:
            while True:
                progress = await job.progress()
                jobs.trace_chunk(progress, span)
                if progress.tokens and progress.work.span.is_prompt:
                    self._stages.add("prefill", started)
                checked += len(progress.work.guesses)
                accepted += max(0, len(progress.tokens) - 1)
                for token in progress.tokens[: -1 if progress.finish_reason else None]:
                    self._sent.append(token.id)
                    if not self._outlet.offer(token.id):
                        await self._outlet.send(self._reply(token), only_tokens_follow=True)
                if progress.finish_reason:
                    span.set_attribute("gen_ai.usage.output_tokens", len(self._sent) + 1)
                    return self._reply(progress.tokens[-1], progress.finish_reason)
        finally:
            if checked:
                span.set_attributes(
                    {"pdmesh.guesses_checked": checked, "pdmesh.guesses_accepted": accepted}
                )
            span.end()

    def _reply(
        self, token: Token, reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    ) -> DecodeGenerateResponse:
        return DecodeGenerateResponse(
            token=token,
            finish_reason=reason,
            fake=self._is_fake,
            cached_tokens=self._cached_tokens,
            stages=self._stages.take(),
        )
