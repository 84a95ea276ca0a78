"""One answer's tokens, from as many decode workers as it takes.

The gateway keeps the tokens so far. Another worker continues from them, and since a draw
depends only on the seed and the position, it writes what the first would have.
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
from pdmesh.handoff.tokens import is_in_vocabulary
from pdmesh.rpc.status import refusal
from pdmesh.telemetry import tracing
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest, DecodeGenerateResponse
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP

from .cache_index import Prompt
from .feed import Slot
from .members import Member
from .router import History, Route, Router
from .timelines import Timeline

log = logging.getLogger(__name__)

Call = grpc.aio.UnaryStreamCall[DecodeGenerateRequest, DecodeGenerateResponse]

METHOD = "pdmesh.v1.Decode/Generate"
OUT_OF_BOUNDS = "it sent a token outside the vocabulary, or beyond max_tokens"
FIRST_PAUSE_S = 0.01
LONGEST_PAUSE_S = 0.25
MAX_FULL_WORKERS = 3
"""A new request is refused once this many have turned it away."""


class NoFitError(RequestError):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "no decode worker that is left has the context for it")


class _LostError(Exception):
    """The worker died, froze, or broke the protocol."""


class _MovedError(Exception):
    def __init__(self) -> None:
        super().__init__("the gateway ended the call")


class Relay:
    def __init__(
        self,
        router: Router,
        settings: GatewaySettings,
        request: DecodeGenerateRequest,
        vocab_size: int,
        span: Span,
        timeline: Timeline,
    ) -> None:
        """A `max_tokens` of zero in the request stands for what the context leaves."""
        self._router = router
        self._settings = settings
        self._request = request
        self._vocab_size = vocab_size
        self._span = span
        self._timeline = timeline
        self._history = History()
        self._failures = self._cached_tokens = 0
        self._max_tokens = request.max_tokens
        """Of the attempt under way."""
        self._was_admitted = False
        self._give_up_at: float | None = None
        self._pause_s = FIRST_PAUSE_S
        self._call: Call | None = None
        self._slot = Slot(0, 0)
        self._is_on_feed = self._is_fake = False
        self._is_moved = False
        self._stopped: RequestError | None = None
        self.member: Member | None = None
        """The decode worker that has it now."""

    async def tokens(self) -> AsyncGenerator[DecodeGenerateResponse]:
        """The last is yielded once the worker has been let go."""
        started = time.monotonic()
        while True:
            try:
                route = self._route()
                member = route.decode.member
                with self._attempt(route) as call:
                    while not (reply := await self._next(call, route)).finish_reason:
                        yield reply
                member.on_outcome(failed_at=None)
                yield reply
                return
            except _MovedError:
                if not self._stopped:
                    self._note("handed_over", member)
            except _LostError as error:
                name = member.record.info.id
                log.warning("%s was lost on %s: %s", self._request.request_id, name, error)
                member.on_outcome(failed_at=time.monotonic())
                self._note("worker_lost", member)
                self._count_failure()
                await asyncio.sleep(FIRST_PAUSE_S)  # The router hears of a death as late as this.
            except RequestError as error:
                await self._wait_or_raise(error, started)

    @property
    def num_ready(self) -> int:
        """Tokens that it can yield without waiting."""
        return len(self._slot.token_ids) if self._is_on_feed else 0

    @contextmanager
    def _attempt(self, route: Route) -> Iterator[Call]:
        member, info = route.decode.member, route.decode.member.record.info
        attributes = {"pdmesh.decode_worker": info.id}
        message, feed = self._to_decode(route), member.feed
        with (
            route,
            member.contact.in_use() as channel,
            feed.slot(message.max_tokens) as self._slot,
            tracing.rpc_client_span(METHOD, self._span, info.address, attributes) as span,
        ):
            message.feed, message.feed_slot, self._is_on_feed = feed.name, self._slot.number, False
            call = DecodeStub(channel).Generate(message, metadata=tracing.to_metadata(span))
            self._timeline.on_attempt(info.id)
            self._history.tried.add(info.incarnation)
            self._call, self._is_moved, self.member = call, False, member
            try:
                yield call
            finally:
                call.cancel()
                self._call = self.member = None

    def _route(self) -> Route:
        if self._stopped:
            raise self._stopped
        request, history = self._request, self._history
        prompt = Prompt([*request.token_ids, *history.answer], request.cache_salt)
        left = max(1, request.max_tokens - len(history.answer))
        if (route := self._router.route(prompt, left, history)) is None:
            raise NoFitError
        return route

    def _to_decode(self, route: Route) -> DecodeGenerateRequest:
        decode = route.decode.member.record.info
        message = DecodeGenerateRequest(
            decode_incarnation=decode.incarnation,
            max_tokens=decode.context_length - len(self._request.token_ids),
            prefills=route.choices,
            local_prefill=self._router.local_prefill,
            replica=route.decode.replica,
            answer_token_ids=self._history.answer,
            is_resumed=self._was_admitted,
            max_retries=self._settings.max_retries - self._failures,
        )
        message.MergeFrom(self._request)
        self._max_tokens = message.max_tokens
        return message

    async def _next(self, call: Call, route: Route) -> DecodeGenerateResponse:
        if self._is_on_feed:
            if (token_id := await self._slot.next()) is not None:
                return self._fed(token_id)
            if not (self._slot.is_whole or self._is_moved):
                raise _LostError("its feed broke off")
        while (reply := await self._read(call)).failed_prefill:
            self._history.tried.add(reply.failed_prefill)
            self._note("handoff_failed", route.decode.member)
            self._count_failure()
        for stage in reply.stages:
            self._timeline.on_stage(stage)
        answer, token = self._history.answer, reply.token
        is_last = len(answer) + 1 >= self._max_tokens
        if reply.finish_reason not in (0, FINISH_REASON_STOP, FINISH_REASON_LENGTH):
            raise _LostError("it sent an unknown finish reason")
        if not is_in_vocabulary(token, self._vocab_size) or (is_last and not reply.finish_reason):
            raise _LostError(OUT_OF_BOUNDS)
        num_scores = len(self._request.token_ids) - 1 if self._request.sampling.score_prompt else 0
        if len(token.prompt) != (0 if answer else num_scores):
            raise _LostError("it sent the wrong number of prompt logprobs")
        if not answer:
            self._history.fingerprint = route.decode.member.record.info.fingerprint
            self._request.max_tokens = self._max_tokens
            self._cached_tokens = min(reply.cached_tokens, len(self._request.token_ids))
        answer.append(token.id)
        route.prompt_done()
        self._was_admitted, self._give_up_at = True, None
        reply.cached_tokens = self._cached_tokens
        self._is_on_feed, self._is_fake = reply.continues_on_feed, reply.fake
        if self._is_on_feed and self._request.sampling.HasField("logprobs"):
            raise _LostError("it sent tokens without their logprobs")
        self._timeline.on_token(reply.cached_tokens)
        return reply

    def _fed(self, token_id: int) -> DecodeGenerateResponse:
        if token_id >= self._vocab_size or len(self._history.answer) + 1 >= self._max_tokens:
            raise _LostError(OUT_OF_BOUNDS)
        self._history.answer.append(token_id)
        self._timeline.on_token(self._cached_tokens)
        reply = DecodeGenerateResponse(fake=self._is_fake, cached_tokens=self._cached_tokens)
        reply.token.id = token_id
        return reply

    async def _read(self, call: Call) -> DecodeGenerateResponse:
        try:
            reply = await call.read()
        except grpc.aio.AioRpcError as error:
            if (refused := refusal(error)) and refused.code is not Code.INTERNAL:
                raise refused from None
            raise _LostError(error.details()) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise _MovedError if self._is_moved else _LostError("it hangs") from None
        if not isinstance(reply, DecodeGenerateResponse):
            raise _LostError("it ended the answer early")
        return reply

    def _note(self, event: str, member: Member) -> None:
        self._was_admitted, self._give_up_at = True, None
        self._timeline.on_failover(event)
        attributes = {"pdmesh.tokens_sent": len(self._history.answer)}
        self._span.add_event(event, {"pdmesh.decode_worker": member.record.info.id, **attributes})

    def _count_failure(self) -> None:
        self._failures += 1
        if self._failures > self._settings.max_retries:
            message = f"a worker or a handoff failed it {self._failures} times (max_retries)"
            self._stopped = RequestError(Code.UNAVAILABLE, message)
            raise self._stopped

    async def _wait_or_raise(self, error: RequestError, started: float) -> None:
        """Nobody took it. That did no harm, so only time limits the tries."""
        now, history, timeout_s = time.monotonic(), self._history, self._settings.resume_timeout_s
        is_passing = error.code in (Code.UNAVAILABLE, Code.OVERLOADED)
        if error is self._stopped or not (is_passing and history.tried):
            raise error
        if error.code is Code.OVERLOADED and not self._was_admitted:
            is_quick = len(history.tried) < MAX_FULL_WORKERS and now - started < timeout_s
            if is_quick and self._has_untried():
                return
            raise error
        if self._give_up_at is None:
            self._give_up_at, self._pause_s = now + timeout_s, FIRST_PAUSE_S
        if now >= self._give_up_at or not self._router.may_recover(history):
            raise error
        await asyncio.sleep(self._pause_s)
        self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)

    def _has_untried(self) -> bool:
        try:
            return self._route().decode.member.record.info.incarnation not in self._history.tried
        except RequestError:
            return False

    def hand_over(self) -> bool:
        """Moves it from its draining worker, if another has a place for it now."""
        try:
            other = self._route().decode
        except RequestError:
            return False
        return other.load < other.member.places_per_replica and self._leave()

    def stop(self, error: RequestError) -> None:
        self._stopped = error
        self._leave()

    def _leave(self) -> bool:
        """Ends the attempt under way, unless it has ended by itself."""
        if not (self._call and self._call.cancel()):
            return False
        self._is_moved = True
        self._slot.end(is_whole=False)
        return True
