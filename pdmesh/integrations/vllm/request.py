"""A request in vLLM, as a role sees it. It joins the scheduler's events with vLLM's outputs."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pdmesh.engine.interface import Progress, RetractedError
from pdmesh.engine.request import EngineRequest, RequestKind
from pdmesh.errors import Code, RequestError, non_finite_logits
from pdmesh.integrations.vllm import messages
from pdmesh.integrations.vllm.cache import CacheDescription
from pdmesh.v1 import sampling_pb2
from pdmesh.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED, FinishReason, Token, TokenLogprob

log = logging.getLogger(__name__)

FINISH_REASONS = {
    None: FINISH_REASON_UNSPECIFIED,
    "stop": sampling_pb2.FINISH_REASON_STOP,
    "length": sampling_pb2.FINISH_REASON_LENGTH,
}


class VllmRequest:
    """`AdmittedRequest` in engine/interface.py says what each method means."""

    def __init__(
        self,
        request: EngineRequest,
        cache: CacheDescription,
        on_resume: Callable[["VllmRequest", int], None],
    ) -> None:
        self.request = request
        self.key = uuid.uuid4().hex
        self.state = "waiting"
        """It is one of the states that `RequestStatus` in worker.proto lists."""
        self.pages: list[list[int]] = [[] for _ in cache.pools]
        self.num_cached = 0
        self.num_computed = 0
        self.num_new_tokens = 0
        self.stuck_read: asyncio.Future[Any] | None = None
        self._cache = cache
        self._on_resume = on_resume
        self._first_token_id = 0
        self._failure: Exception | None = None
        self._is_admitted = asyncio.Event()
        self._is_running = asyncio.Event()
        self._last_chunk: asyncio.Future[Progress] = asyncio.Future()
        """The step that ended the prompt, which waits here for its token."""
        self._updates: asyncio.Queue[Progress | Exception] = asyncio.Queue()
        """The request's prompt chunks and its token limit bound this queue."""

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.request.token_ids)

    @property
    def prompt_tokens_pending(self) -> int:
        if self.request.kind is RequestKind.RECEIVED:
            return 0
        return max(0, self.num_prompt_tokens - self.num_computed)

    @property
    def num_blocks(self) -> int:
        pools = zip(self._cache.pools, self.pages, strict=True)
        return sum(pool.count_blocks(pages) for pool, pages in pools)

    @property
    def num_loading_blocks(self) -> int:
        """The blocks that a RECEIVED request's handoff fills."""
        page_size = self._cache.geometry.page_size
        pools = zip(self._cache.pools, self.pages, self.from_tokens, strict=True)
        return sum(pool.count_blocks(pages[start // page_size :]) for pool, pages, start in pools)

    # For the role.

    @property
    def from_tokens(self) -> list[int]:
        page_size = self._cache.geometry.page_size
        starts = []
        for pool in self._cache.geometry.pools:
            live_page = pool.first_live_token(self.num_prompt_tokens) // page_size
            starts.append(0 if pool.is_state else max(self.num_cached, live_page * page_size))
        return starts

    async def progress(self) -> Progress:
        update = await self._updates.get()
        if isinstance(update, Exception):
            raise update
        return update

    def add_first_token(self, token_id: int) -> FinishReason.ValueType:
        self._first_token_id = token_id
        self.num_new_tokens = 1
        if token_id in self.request.stop_token_ids:
            return sampling_pb2.FINISH_REASON_STOP
        if self.request.max_new_tokens == 1:
            return sampling_pb2.FINISH_REASON_LENGTH
        return FINISH_REASON_UNSPECIFIED

    def resume(self) -> None:
        self.state = "ready"
        self.num_computed = self.num_prompt_tokens
        self._on_resume(self, self._first_token_id)

    async def wait_until_running(self) -> None:
        await self._is_running.wait()

    def quarantine(self, pool: int, pages: list[int], read: asyncio.Future[Any]) -> None:
        """vLLM withholds all of a request's blocks or none."""
        self.stuck_read = read

    # For the replica.

    async def wait_for_pages(self) -> None:
        await self._is_admitted.wait()
        if self._failure and self.state == "waiting":
            raise self._failure

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._updates.put_nowait(error)
        self._is_admitted.set()
        self._is_running.set()

    def on_event(self, event: messages.Event) -> None:
        kind = self.request.kind
        match event:
            case messages.Admitted(_, num_cached, block_ids):
                self.state = "receiving" if kind is RequestKind.RECEIVED else "running"
                self.num_cached = self.num_computed = num_cached
                self._set_pages(block_ids)
                self._is_admitted.set()
            case messages.Computed(_, end, block_ids, started_ns, ended_ns):
                self._set_pages(block_ids)
                start = self.num_computed
                self.num_computed = end
                step = Progress(
                    start, end, True, 0, [], FINISH_REASON_UNSPECIFIED, started_ns, ended_ns
                )
                if end < self.num_prompt_tokens:
                    self._updates.put_nowait(step)
                elif not self._last_chunk.done():
                    self._last_chunk.set_result(step)
            case messages.Running():
                self.state = "running"
                self._is_running.set()
            case messages.NonFinite():
                self._fail_as_non_finite()
            case messages.Preempted() if kind is RequestKind.RECEIVED:
                self.fail(RetractedError())
            case messages.Preempted():
                self.fail(RequestError(Code.OVERLOADED, "vLLM preempted the prompt"))

    async def on_output(self, output: Any) -> None:
        """Takes one of vLLM's `RequestOutput`s, which has the tokens since the last one."""
        (completion,) = output.outputs
        if completion.finish_reason not in FINISH_REASONS:
            message = f"vLLM ended the request with {completion.finish_reason!r}"
            raise RequestError(Code.UNAVAILABLE, message)
        num_top = self.request.sampling.logprobs
        tokens = _to_tokens(completion.token_ids, completion.logprobs, num_top)
        if self.num_new_tokens:
            start = self.num_computed
            now_ns = time.time_ns()
            step = Progress(
                start, start + len(tokens), False, 0, [], FINISH_REASON_UNSPECIFIED, now_ns, now_ns
            )
        else:
            step = await self._last_chunk
            if output.prompt_logprobs:
                prompt = self.request.token_ids[1:]
                tokens[0].prompt.extend(
                    _to_tokens(prompt, output.prompt_logprobs[1:], num_top or 0)
                )
                if any(math.isnan(token.logprob) for token in tokens[0].prompt):
                    self._fail_as_non_finite()
        end = self.num_prompt_tokens + self.num_new_tokens + len(tokens)
        step.tokens = tokens
        step.finish_reason = FINISH_REASONS[completion.finish_reason]
        self.num_new_tokens += len(tokens)
        self.num_computed = end - 1
        if step.finish_reason:
            self.state = "done"
        self._updates.put_nowait(step)

    def _fail_as_non_finite(self) -> None:
        if not self._failure:
            error = non_finite_logits()
            log.error("%s failed: %s", self.request.request_id, error)
            self.fail(error)

    def _set_pages(self, block_ids: messages.BlockIds) -> None:
        for pool, pages in zip(self._cache.pools, self.pages, strict=True):
            pages[:] = pool.pages_of(block_ids)


def _to_tokens(
    token_ids: Sequence[int], logprobs: Sequence[Mapping[int, Any]] | None, num_top: int | None
) -> list[Token]:
    """vLLM gives each position the logprobs of its token and of the likeliest ones, together."""
    if num_top is None or logprobs is None:
        return [Token(id=token_id) for token_id in token_ids]
    tokens = []
    for token_id, scores in zip(token_ids, logprobs, strict=True):
        ranked = sorted(scores, key=lambda id_: scores[id_].rank)
        top = [TokenLogprob(id=id_, logprob=scores[id_].logprob) for id_ in ranked[:num_top]]
        tokens.append(Token(id=token_id, logprob=scores[token_id].logprob, top=top))
    return tokens
