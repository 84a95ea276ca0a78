"""One request on a decode worker: it gets its prompt's KV, and then streams its tokens.

The KV comes through a handoff from a prefill worker, or is computed here. Each try, after a failed
handoff or a retraction, is a new engine request whose prompt ends with the tokens already sent.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass, replace

from opentelemetry.trace import Span

from pdmesh.engine.interface import AdmittedRequest, RetractedError
from pdmesh.engine.request import EngineRequest, RequestKind, next_arrival
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.kv_transfer.client import DeclinedError, FirstToken, IncomingHandoff, ReceiverConfig
from pdmesh.kv_transfer.connection import CompletedRead
from pdmesh.kv_transfer.protocol.states import HandoffError
from pdmesh.sampling.params import SamplingParams
from pdmesh.telemetry import tracing
from pdmesh.v1.decode_pb2 import (
    LOCAL_PREFILL_AUTO,
    DecodeGenerateRequest,
    DecodeGenerateResponse,
    PrefillChoice,
)
from pdmesh.v1.prefill_pb2 import OpenHandoff
from pdmesh.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason, Token
from pdmesh.worker.replicas import ReplicaSet, admit_traced, trace_prompt_chunk

from .local_prefill import is_faster_here
from .peers import Peer, Peers
from .stages import StageTimes
from .token_stream import TokenSender

log = logging.getLogger(__name__)

MAX_HANDOFFS = 3


@dataclass(frozen=True)
class GenerationContext:
    """What all the requests of a decode worker have in common."""

    worker_id: str
    peers: Peers
    receiver: ReceiverConfig
    fallbacks: Counter[str]
    short_prompt_tokens: int
    hold_first_token: bool
    is_fake: bool


class _NoHandoffError(RequestError):
    """No prefill worker supplied the prompt's KV."""

    def __init__(self, code: Code, reason: str, has_outgrown_prefill: bool) -> None:
        super().__init__(code, reason)
        self.has_outgrown_prefill = has_outgrown_prefill


class Generation:
    def __init__(
        self,
        context: GenerationContext,
        replicas: ReplicaSet,
        request: DecodeGenerateRequest,
        sender: TokenSender,
        span: Span,
    ) -> None:
        self._context = context
        self._peers = context.peers
        self._replicas = replicas
        self._request = request
        self._sender = sender
        self._span = span
        sampling = SamplingParams.from_proto(request.sampling)
        self._sampling = replace(sampling, answer_start=len(request.token_ids))
        self._stages = StageTimes(context.worker_id)
        self._replica = replicas.choose(request.replica if request.HasField("replica") else None)
        self._arrival = next_arrival(request.is_resumed)
        self._is_resumed = request.is_resumed
        self._sent = list(request.answer_token_ids)
        self._cached_tokens = 0
        self._num_failed_handoffs = 0
        self._max_retries = request.max_retries if request.HasField("max_retries") else MAX_HANDOFFS

    async def run(self) -> DecodeGenerateResponse:
        """Sends all but the last token. It returns that one once the request's pages are free."""
        if self._context.is_fake and self._sampling.score_prompt:
            raise invalid("echo", "a worker with the fake transport never reads the prompt")
        await self._replicas.prepare_sampling(self._sampling, self._replica)
        while True:
            try:
                return await self._generate()
            except RetractedError:
                self._is_resumed = True
                self._span.add_event("retracted", {"pdmesh.tokens_sent": len(self._sent)})

    # Where the prompt's KV comes from.

    async def _generate(self) -> DecodeGenerateResponse:
        request = self._request
        if self._context.is_fake:
            return await self._prefill_here(self._engine_request(skips_prompt=True))
        is_auto = request.local_prefill == LOCAL_PREFILL_AUTO and not self._peers.is_aggregated
        if is_auto and request.prefills:
            local = self._engine_request()
            short_prompt_tokens = self._context.short_prompt_tokens
            if await is_faster_here(self._replica, local, request.prefills[0], short_prompt_tokens):
                return await self._prefill_here(local)
        try:
            return await self._try_prefill_workers()
        except _NoHandoffError as error:
            if not (request.local_prefill or error.has_outgrown_prefill):
                message = f"{error}, and gateway.local_prefill is never"
                raise RequestError(error.code, message) from None
            if not self._peers.is_aggregated:
                log.warning("computing the prompt of %s here: %s", request.request_id, error)
                self._context.fallbacks["local_prefill"] += 1
        return await self._prefill_here(self._engine_request())

    async def _try_prefill_workers(self) -> DecodeGenerateResponse:
        """Tries the gateway's choices in order."""
        request = self._request
        code = Code.UNAVAILABLE
        reason = "no prefill worker is available"
        has_outgrown_prefill = False
        for choice in request.prefills[:MAX_HANDOFFS]:
            peer = self._peers.by_incarnation.get(choice.incarnation)
            if peer is None or not peer.is_usable:
                continue
            if request.local_prefill and 0 < self._num_failed_handoffs == self._max_retries:
                break  # The last try goes to local prefill, which needs no transfer.
            if self._sent and len(request.token_ids) + len(self._sent) > peer.info.context_length:
                has_outgrown_prefill = True
                reason = "with its answer so far it is too long for prefill"
                continue
            handoff = peer.new_handoff(
                self._context.receiver, self._replica.transfer, self._on_read
            )
            try:
                return await self._prefill_there(peer, choice, handoff)
            except DeclinedError as error:
                code = error.code
                if code is Code.OVERLOADED:
                    reason = "the prefill workers are full"
            except HandoffError as error:
                code = Code.UNAVAILABLE
                reason = "the prefill handoff failed"
                await self._on_failed_handoff(peer, error, handoff.has_stuck_read)
        raise _NoHandoffError(code, reason, has_outgrown_prefill)

    async def _on_failed_handoff(self, peer: Peer, error: HandoffError, is_stuck: bool) -> None:
        request = self._request
        log.warning("handoff of %s from %s failed: %s", request.request_id, peer.info.id, error)
        self._context.receiver.stats.handoffs_failed += 1
        self._peers.on_failure(peer, str(error), is_stuck)
        self._is_resumed = True
        self._num_failed_handoffs += 1
        if request.HasField("max_retries"):
            # The gateway keeps the count too, since this worker may be the next to fail.
            await self._sender.send(DecodeGenerateResponse(failed_prefill=peer.info.incarnation))
        if self._num_failed_handoffs > self._max_retries:
            raise RequestError(Code.ABORTED, "the prefill handoff failed too often")

    def _engine_request(
        self, kind: RequestKind = RequestKind.LOCAL, skips_prompt: bool = False
    ) -> EngineRequest:
        request = self._request
        return EngineRequest(
            [*request.token_ids, *self._sent],
            self._sampling,
            request.max_tokens - len(self._sent),
            kind,
            frozenset(request.stop_token_ids),
            cache_salt=request.cache_salt,
            request_id=request.request_id,
            arrival=self._arrival,
            priority=request.priority,
            tenant=request.tenant,
            is_resumed=self._is_resumed,
            is_paced=not skips_prompt,
            skips_prompt=skips_prompt,
        )

    # One try.

    async def _prefill_here(self, request: EngineRequest) -> DecodeGenerateResponse:
        queued_at = time.monotonic()
        async with admit_traced(self._replica, request, "decode.queue", self._span) as admitted:
            self._stages.add("queue", queued_at)
            self._note_cached(admitted.num_cached)
            return await self._stream_tokens(admitted)

    async def _prefill_there(
        self, peer: Peer, choice: PrefillChoice, handoff: IncomingHandoff
    ) -> DecodeGenerateResponse:
        request = self._engine_request(RequestKind.RECEIVED)
        last_reply: DecodeGenerateResponse | None = None
        held_token: Token | None = None

        async def on_first_token(first: FirstToken) -> bool:
            """Returns whether the answer goes on, and so needs the prompt's KV."""
            nonlocal last_reply, held_token
            self._stages.add("prefill_queue", first.opened_at, first.admitted_at, peer.info.id)
            self._stages.add("prefill", first.admitted_at, worker=peer.info.id)
            self._note_cached(first.cached_tokens)
            if finish_reason := admitted.add_first_token(first.token.id):
                last_reply = self._reply(first.token, finish_reason)
                return False
            if self._context.hold_first_token and not self._sent and self._replica.is_decoding:
                held_token = first.token
            else:
                await self._send_on_call(first.token)
            return True

        queued_at = time.monotonic()
        async with admit_traced(self._replica, request, "decode.queue", self._span) as admitted:
            self._stages.add("queue", queued_at)
            with peer.remote.in_use():
                opening = _opening(request, choice)
                needs_kv = request.max_new_tokens > 1
                await handoff.receive(opening, admitted, on_first_token, self._span, needs_kv)
            if last_reply is not None:
                return last_reply
            peer.breaker.on_success()
            admitted.resume()
            if held_token is not None:
                await admitted.wait_until_running()
                await self._send_on_call(held_token)
            return await self._stream_tokens(admitted)

    async def _stream_tokens(self, admitted: AdmittedRequest) -> DecodeGenerateResponse:
        span = tracing.start_span("decode.tokens", self._span)
        started = time.monotonic()
        num_verified = 0
        num_accepted = 0
        try:
            while True:
                progress = await admitted.progress()
                tokens = progress.tokens
                if progress.is_prompt:
                    trace_prompt_chunk(progress, span)
                    if tokens:
                        self._stages.add("prefill", started)
                if progress.num_draft_tokens:
                    num_verified += progress.num_draft_tokens
                    num_accepted += max(0, len(tokens) - 1)
                for token in tokens[:-1] if progress.finish_reason else tokens:
                    self._sent.append(token.id)
                    if not self._sender.offer(token.id):
                        await self._sender.send(self._reply(token), only_tokens_follow=True)
                if progress.finish_reason:
                    span.set_attribute("gen_ai.usage.output_tokens", len(self._sent) + 1)
                    return self._reply(tokens[-1], progress.finish_reason)
        finally:
            if num_verified:
                span.set_attribute("pdmesh.guesses_checked", num_verified)
                span.set_attribute("pdmesh.guesses_accepted", num_accepted)
            span.end()

    # Replies.

    async def _send_on_call(self, token: Token) -> None:
        self._sent.append(token.id)
        await self._sender.send(self._reply(token))

    def _on_read(self, read: CompletedRead) -> None:
        self._stages.add("transfer", time.monotonic() - read.duration_s, num_bytes=read.num_bytes)

    def _note_cached(self, num_tokens: int) -> None:
        """Only the try that yields the first token counts. A later try finds that one's pages."""
        if not self._sent:
            self._cached_tokens = num_tokens

    def _reply(
        self, token: Token, finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED
    ) -> DecodeGenerateResponse:
        return DecodeGenerateResponse(
            token=token,
            finish_reason=finish_reason,
            fake=self._context.is_fake,
            cached_tokens=self._cached_tokens,
            stages=self._stages.take(),
        )


def _opening(request: EngineRequest, choice: PrefillChoice) -> OpenHandoff:
    return OpenHandoff(
        request_id=request.request_id,
        token_ids=request.token_ids,
        sampling=request.sampling.to_proto(),
        cache_salt=request.cache_salt,
        replica=choice.replica if choice.HasField("replica") else None,
        is_resumed=request.is_resumed,
        priority=request.priority,
        tenant=request.tenant,
    )
