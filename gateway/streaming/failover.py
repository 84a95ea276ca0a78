"""Streams one answer's tokens, from as many decode workers as it takes.

The gateway keeps the tokens so far. Another worker continues from them, and since sampling
depends only on the seed and the position, it writes what the first worker would have.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

import grpc
from opentelemetry.trace import Span

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.rpc.status import request_error_of
from pdmesh.rpc.token_stream import IllegalMoveError, StreamMove, StreamPhase, StreamState
from pdmesh.runtime.backoff import Backoff
from pdmesh.sampling.tokens import is_in_vocabulary
from pdmesh.telemetry import tracing
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.sampling_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
)

from ..routing.decision import RequestHistory, RoutingDecision
from ..routing.router import Router
from ..routing.workers import Features, WorkerState
from ..telemetry.timelines import Timeline
from .shared_prompt import SharedPrompt
from .token_stream import TokenInbox

log = logging.getLogger(__name__)

GenerateCall = grpc.aio.UnaryStreamCall[DecodeGenerateRequest, DecodeGenerateResponse]

METHOD = "pdmesh.v1.Decode/Generate"
WORKER_FINISH_REASONS = (FINISH_REASON_UNSPECIFIED, FINISH_REASON_STOP, FINISH_REASON_LENGTH)
OUT_OF_BOUNDS = "it sent a token outside the vocabulary, or beyond max_tokens"
FIRST_PAUSE_S = 0.01
LONGEST_PAUSE_S = 0.25
DEATH_NOTICE_S = 0.01
"""The router can hear of a worker's death this much later than a call to that worker does."""
MAX_FULL_WORKERS = 3
"""A new request is refused once this many workers have turned it away."""


class ContextTooShortError(RequestError):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "no decode worker that is left has the context for it")


class _WorkerLostError(Exception):
    """The worker died, froze, or broke the protocol."""


class _AttemptCancelledError(Exception):
    def __init__(self) -> None:
        super().__init__("the gateway ended the call")


def request_for_attempt(
    request: DecodeGenerateRequest,
    prompt: SharedPrompt,
    decision: RoutingDecision,
    history: RequestHistory,
    max_retries: int,
) -> DecodeGenerateRequest:
    """Adds to `request` its prompt, the chosen workers, and what they need to continue it."""
    info = decision.decode_worker.info
    message = DecodeGenerateRequest(
        decode_incarnation=info.incarnation,
        max_tokens=info.context_length - len(prompt),
        prefills=decision.prefill_choices,
        local_prefill=decision.local_prefill,
        replica=decision.decode.index,
        answer_token_ids=history.answer_token_ids,
        is_resumed=history.was_admitted,
        max_retries=max_retries - history.num_failures,
    )
    message.MergeFrom(request)  # The request's own `max_tokens` wins, unless it is zero.
    message.MergeFrom(prompt.message)
    return message


class FailoverStream:
    """One answer. Each `Decode.Generate` call that is made for it is an attempt."""

    def __init__(
        self,
        router: Router,
        settings: GatewaySettings,
        request: DecodeGenerateRequest,
        prompt: SharedPrompt,
        vocab_size: int,
        span: Span,
        timeline: Timeline,
        features: Features = frozenset(),
    ) -> None:
        """`request` lacks the prompt. A `max_tokens` of zero stands for what the context leaves."""
        self._router = router
        self._settings = settings
        self._request = request
        self._prompt = prompt
        self._vocab_size = vocab_size
        self._span = span
        self._timeline = timeline
        self._history = RequestHistory(features, prompt.holders)
        self._cached_tokens = 0
        self._backoff = Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        self._give_up_at: float | None = None
        self._final_error: RequestError | None = None
        """Once this is set, no further attempt is made."""

        # Each attempt sets these anew.
        self.decision: RoutingDecision | None = None
        self._call: GenerateCall | None = None
        self._max_tokens = request.max_tokens
        self._state = StreamState(request)
        self._inbox = TokenInbox(slot=0, max_tokens=0)
        self._is_fake = False
        self._is_cancelled = False
        self._scores_prompt = False

    async def tokens(self) -> AsyncGenerator[DecodeGenerateResponse]:
        """Yields a reply for each token. The last comes after the worker has been released."""
        started = time.monotonic()
        while True:
            try:
                await self._prompt.wait_for_turn()
                decision = self._route()
                worker = decision.decode_worker
                with self._attempt(decision) as call:
                    reply = await self._next_reply(call, decision)
                    if not reply.finish_reason:
                        yield reply
                        # The first token may overtake the prompt's KV, but the second needs it.
                        reply = await self._next_reply(call, decision)
                        self._prompt.on_reached(decision.decode)
                    elif self._max_tokens == 1:
                        self._prompt.on_reached(decision.decode)  # No choice needs the KV.
                    self._prompt.on_started(self)
                    while not reply.finish_reason:
                        yield reply
                        reply = await self._next_reply(call, decision)
                worker.on_success()
                yield reply
                return
            except _AttemptCancelledError:
                if not self._final_error:
                    self._record_failover("handed_over", worker)
            except _WorkerLostError as error:
                log.warning("%s was lost on %s: %s", self._request.request_id, worker.id, error)
                worker.on_failure(time.monotonic())
                self._record_failover("worker_lost", worker)
                self._count_failure()
                await asyncio.sleep(DEATH_NOTICE_S)
            except RequestError as error:
                await self._wait_or_raise(error, started)

    @property
    def num_ready(self) -> int:
        """How many tokens `tokens` can yield without waiting."""
        return len(self._inbox.token_ids) if self._state.is_on_shared_stream else 0

    def hand_over(self) -> bool:
        """Moves the answer off its draining worker, if another has room for it now."""
        try:
            replica = self._route().decode
        except RequestError:
            return False
        return replica.load < replica.capacity and self._cancel_attempt()

    def reroute(self) -> bool:
        """Starts the attempt again, if there is a way to compute its prompt elsewhere."""
        try:
            self._route()
        except RequestError:
            return False
        return self._cancel_attempt()

    def stop(self, error: RequestError) -> None:
        """Ends the answer with this error."""
        self._final_error = error
        self._cancel_attempt()

    def _cancel_attempt(self) -> bool:
        """Returns False if there is no attempt, or if its call has already ended."""
        if not (self._call and self._call.cancel()):
            return False
        self._is_cancelled = True
        self._inbox.close(StreamMove.BREAK)
        return True

    @property
    def _needs_scores(self) -> bool:
        """The prompt's logprobs go to the client with the first token."""
        return self._request.sampling.score_prompt and not self._history.answer_token_ids

    def _route(self) -> RoutingDecision:
        if self._final_error:
            raise self._final_error
        history = self._history
        history.sibling_was_sent = self._prompt.was_sent
        if self._needs_scores and self._prompt.scored_by is not None:
            history.fingerprint = self._prompt.scored_by  # No answer may mix two models.
        num_tokens_left = max(1, self._request.max_tokens - len(history.answer_token_ids))
        decision = self._router.route(self._prompt.tokenized, num_tokens_left, history)
        if decision is None:
            raise ContextTooShortError
        return decision

    @contextmanager
    def _attempt(self, decision: RoutingDecision) -> Iterator[GenerateCall]:
        worker = decision.decode_worker
        attributes = {"pdmesh.decode_worker": worker.id}
        max_retries = self._settings.max_retries
        prompt = self._prompt
        message = request_for_attempt(self._request, prompt, decision, self._history, max_retries)
        self._scores_prompt = self._needs_scores and prompt.scored_by is None
        message.sampling.score_prompt = self._scores_prompt
        shared_stream = worker.shared_stream()
        with (
            decision,
            worker.remote.in_use() as channel,
            shared_stream.inbox(message.max_tokens) as inbox,
            tracing.rpc_client_span(METHOD, self._span, worker.info.address, attributes) as span,
        ):
            message.feed = shared_stream.name
            message.feed_slot = inbox.slot
            call = DecodeStub(channel).Generate(message, metadata=tracing.to_metadata(span))
            self._timeline.on_attempt(worker.id)
            self._history.tried.add(worker.incarnation)
            self.decision = decision
            self._call = call
            self._max_tokens = message.max_tokens
            self._state = StreamState(message)
            self._inbox = inbox
            self._is_cancelled = False
            prompt.on_start(self, decision, self._scores_prompt)
            try:
                yield call
            finally:
                prompt.on_started(self)
                call.cancel()
                self._call = None
                self.decision = None

    async def _next_reply(
        self, call: GenerateCall, decision: RoutingDecision
    ) -> DecodeGenerateResponse:
        if self._state.is_on_shared_stream:
            if (token_id := await self._inbox.next()) is not None:
                return self._accept_shared_token(token_id)
            self._leave_shared_stream()
        while (reply := await self._read(call)).failed_prefill:
            self._history.tried.add(reply.failed_prefill)
            self._record_failover("handoff_failed", decision.decode_worker)
            self._count_failure()
        for stage in reply.stages:
            self._timeline.on_stage(stage)
            if prefill := decision.prefill_that_ran(stage):
                self._prompt.on_reached(prefill)
        self._check_reply(reply)
        if reply.continues_on_feed:
            self._join_shared_stream()
        if self._needs_scores and self._prompt.scored_by is None:
            await self._prompt.keep_scores(reply.token, decision.decode_worker.fingerprint)
        self._accept_reply(reply, decision)
        return reply

    def _join_shared_stream(self) -> None:
        try:
            self._state.apply(StreamMove.JOIN)
        except IllegalMoveError as error:
            raise _WorkerLostError(str(error)) from None

    def _leave_shared_stream(self) -> None:
        """Makes the move that closed the inbox, now that every token before it has been read."""
        assert self._inbox.closing_move is not None
        self._state.apply(self._inbox.closing_move)
        if self._state.phase is StreamPhase.BROKEN:
            raise self._interruption("its shared stream broke off")

    def _interruption(self, reason: str) -> Exception:
        """An attempt that breaks off is the worker's fault, unless the gateway cancelled it."""
        return _AttemptCancelledError() if self._is_cancelled else _WorkerLostError(reason)

    async def _read(self, call: GenerateCall) -> DecodeGenerateResponse:
        try:
            reply = await call.read()
        except grpc.aio.AioRpcError as error:
            if (refused := request_error_of(error)) and refused.code is not Code.INTERNAL:
                raise refused from None
            raise _WorkerLostError(error.details()) from None
        except asyncio.CancelledError:
            # gRPC raises this both when the task is cancelled and when only the call is.
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise self._interruption("it hangs") from None
        if not isinstance(reply, DecodeGenerateResponse):
            raise _WorkerLostError("it ended the answer early")
        return reply

    def _check_reply(self, reply: DecodeGenerateResponse) -> None:
        if reply.finish_reason not in WORKER_FINISH_REASONS:
            raise _WorkerLostError("it sent an unknown finish reason")
        num_answered = len(self._history.answer_token_ids)
        overruns = num_answered + 1 >= self._max_tokens and not reply.finish_reason
        if overruns or not is_in_vocabulary(reply.token, self._vocab_size):
            raise _WorkerLostError(OUT_OF_BOUNDS)
        has_scores = self._scores_prompt and not num_answered
        num_prompt_logprobs = len(self._prompt) - 1 if has_scores else 0
        if len(reply.token.prompt) != num_prompt_logprobs:
            raise _WorkerLostError("it sent the wrong number of prompt logprobs")

    def _accept_reply(self, reply: DecodeGenerateResponse, decision: RoutingDecision) -> None:
        history = self._history
        if not history.answer_token_ids:
            # The first token fixes the model, the length limit and the cached count for good.
            history.fingerprint = decision.decode_worker.fingerprint
            self._request.max_tokens = self._max_tokens
            self._cached_tokens = min(reply.cached_tokens, len(self._prompt))
            self._prompt.has_answer = True
        history.answer_token_ids.append(reply.token.id)
        history.was_admitted = True
        decision.on_prompt_done()
        self._give_up_at = None
        self._is_fake = reply.fake
        reply.cached_tokens = self._cached_tokens
        self._timeline.on_token(self._cached_tokens)

    def _accept_shared_token(self, token_id: int) -> DecodeGenerateResponse:
        """The last token comes on the answer's own call, so this one must leave room for it."""
        answer = self._history.answer_token_ids
        if token_id >= self._vocab_size or len(answer) + 1 >= self._max_tokens:
            raise _WorkerLostError(OUT_OF_BOUNDS)
        answer.append(token_id)
        self._timeline.on_token(self._cached_tokens)
        reply = DecodeGenerateResponse(fake=self._is_fake, cached_tokens=self._cached_tokens)
        reply.token.id = token_id
        return reply

    def _record_failover(self, kind: str, worker: WorkerState) -> None:
        self._history.was_admitted = True
        self._give_up_at = None
        self._timeline.on_failover(kind)
        num_sent = len(self._history.answer_token_ids)
        self._span.add_event(
            kind, {"pdmesh.decode_worker": worker.id, "pdmesh.tokens_sent": num_sent}
        )

    def _count_failure(self) -> None:
        history = self._history
        history.num_failures += 1
        if history.num_failures > self._settings.max_retries:
            message = f"a worker or a handoff failed it {history.num_failures} times (max_retries)"
            self._final_error = RequestError(Code.UNAVAILABLE, message)
            raise self._final_error

    async def _wait_or_raise(self, error: RequestError, started: float) -> None:
        """No worker took the request. That does no harm, so only time limits further tries."""
        history = self._history
        timeout_s = self._settings.resume_timeout_s
        now = time.monotonic()
        is_transient = error.code in (Code.UNAVAILABLE, Code.OVERLOADED)
        if error is self._final_error or not (is_transient and history.is_under_way):
            raise error
        if error.code is Code.OVERLOADED and not (history.was_admitted or self._prompt.has_answer):
            # A new request tries a few other workers at once, and never waits for room.
            has_tries_left = len(history.tried) < MAX_FULL_WORKERS and now - started < timeout_s
            if has_tries_left and self._next_worker_is_untried():
                return
            raise error
        if self._give_up_at is None:
            self._give_up_at = now + timeout_s
            self._backoff.reset()
        if now >= self._give_up_at or not self._router.may_recover(history):
            raise error
        await asyncio.sleep(self._backoff.next_pause_s())

    def _next_worker_is_untried(self) -> bool:
        try:
            worker = self._route().decode_worker
        except RequestError:
            return False
        return worker.incarnation not in self._history.tried
