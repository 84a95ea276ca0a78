"""A request's way through the gateway, whichever API it came by."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path

from opentelemetry.trace import Span

from pdmesh.config.settings import GatewaySettings
from pdmesh.engine.grammars import Grammars
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.inference_pb2 import GenerateResponse

from . import constraints, genai
from .admission import Admission
from .choice import Choice
from .metrics import Metrics
from .parts import THINK, Thinking
from .prompts import Prompts
from .relay import NoFitError, Relay
from .request import Request
from .router import Router
from .timelines import Timeline, Timelines
from .tokenizer import Tokenizer

Pieces = AsyncGenerator[GenerateResponse]


@dataclass(slots=True)
class Backlog:
    """Tells a reader that is behind, so that it can send several messages in one write."""

    has_next: bool = False
    """Whether the next message, or an error, will come without waiting."""


class Generator:
    def __init__(self, settings: GatewaySettings, folder: Path, vocab_size: int) -> None:
        self.settings = settings
        self.model_name = settings.model_name
        self.tokenizer = Tokenizer(folder)
        self.router = Router(settings, self.tokenizer.digest)
        self.admission = Admission(self.router, settings.max_queued_requests)
        self.prompts = Prompts(self.tokenizer, vocab_size, self.router)
        self.metrics = Metrics()
        self.timelines = Timelines(self.metrics)
        self._vocab_size = vocab_size
        self._grammars = Grammars(folder, vocab_size)

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = f"{name[:100]!r} is not served here; this gateway serves {self.model_name!r}"
            raise RequestError(Code.NOT_FOUND, f"model: {message}", "model")

    async def generate(
        self, request: Request, span: Span, backlog: Backlog | None = None
    ) -> Pieces:
        """The choices' messages, as they come. Closing it cancels the request everywhere."""
        genai.describe_request(span, request, self.model_name)
        self.check_model(request.model)
        self.prompts.check_ids("stop_token_ids", request.stop_token_ids)
        self.prompts.check_ids("logit_bias", list(request.sampling.logit_bias))
        with (
            self.admission.admitted(request.num_choices),
            self.timelines.of(request, span) as timelines,
        ):
            prompts = await self._tokenize(request)
            thinking, grammar = self._thinking(request, prompts[0]), ""
            if constraints.is_constrained(request):
                arguments = request, thinking, self._grammars
                grammar = await asyncio.to_thread(constraints.grammar_of, *arguments)
            interval = request.stream_interval or self.settings.stream_interval
            streams, backlog = [], backlog if backlog and len(timelines) == 1 else Backlog()
            for index, timeline in enumerate(timelines):
                prompt = prompts[index // request.n]
                choice = Choice(request, index, prompt, self.tokenizer, thinking, interval)
                streams.append(self._answer(request, choice, grammar, timeline, span, backlog))
            try:
                async with aclosing(merged(streams) if streams[1:] else streams[0]) as pieces:
                    async for piece in pieces:
                        yield piece
            finally:
                genai.describe_outcome(span, prompts, timelines)

    async def _tokenize(self, request: Request) -> list[Sequence[int]]:
        prompts, context = [], self.router.context_length()
        for given in request.prompts:
            prompts.append(prompt := await self.prompts.tokenize(given, request.prompt_field))
            if not prompt:
                raise invalid(request.prompt_field, "is empty")
            if 0 < context < len(prompt) + (request.max_tokens or 1):
                raise self._too_long(request, len(prompt))
        return prompts

    def _thinking(self, request: Request, prompt: Sequence[int]) -> Thinking:
        if self.settings.reasoning_parser == "none" or not request.chat:
            return Thinking.OFF
        ending = self.tokenizer.decode(prompt[-2 * len(THINK) :]).rstrip()
        return Thinking.BEGUN if ending.endswith(THINK) else Thinking.OPTIONAL

    async def _answer(
        self,
        request: Request,
        choice: Choice,
        grammar: str,
        timeline: Timeline,
        span: Span,
        backlog: Backlog,
    ) -> Pieces:
        message = self._to_decode(request, choice, grammar)
        timeline.on_tokenized(len(choice.prompt))
        relay = Relay(self.router, self.settings, message, self._vocab_size, span, timeline)
        try:
            with self.admission.holding(relay):
                async with aclosing(relay.tokens()) as replies:
                    async for reply in replies:
                        if (piece := choice.push(reply)) is None:
                            continue
                        if piece.finish_reason:
                            break
                        backlog.has_next = relay.num_ready >= choice.interval
                        yield piece
        except NoFitError:
            if timeline.num_tokens:
                raise
            raise self._too_long(request, len(choice.prompt)) from None
        assert piece is not None
        backlog.has_next = False
        timeline.on_finish(piece.finish_reason)
        yield piece

    def _too_long(self, request: Request, prompt_tokens: int) -> RequestError:
        context = self.router.context_length()
        if prompt_tokens >= context:
            reason = f"its {prompt_tokens} tokens leave no room in the context of {context}"
        elif prompt_tokens + (request.max_tokens or 1) > context:
            return invalid(
                request.max_tokens_field,
                f"{request.max_tokens} tokens after a prompt of {prompt_tokens} exceed the "
                f"context of {context}",
            )
        else:
            reason = f"its {prompt_tokens} tokens exceed the context of every prefill worker"
        return invalid(request.prompt_field, reason)

    def _to_decode(self, request: Request, choice: Choice, grammar: str) -> DecodeGenerateRequest:
        sampling = replace(
            request.sampling,
            seed=(request.sampling.seed + choice.index % request.n) % 2**64,
            grammar=grammar,
            score_prompt=request.echo and request.sampling.logprobs is not None,
        )
        eos_ids = set() if request.ignore_eos else self.tokenizer.eos_ids
        limit = 0 if request.max_tokens is None else max(1, min(request.max_tokens, 2**32 - 1))
        return DecodeGenerateRequest(
            request_id=request.id,
            token_ids=choice.prompt,
            sampling=sampling.to_proto(),
            max_tokens=limit,
            stop_token_ids=eos_ids.union(request.stop_token_ids),
            cache_salt=request.cache_salt,
        )


async def merged(streams: Sequence[Pieces]) -> Pieces:
    """The first stream to fail ends them all."""
    queue: asyncio.Queue[GenerateResponse | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: Pieces) -> None:
        try:
            async with aclosing(stream):
                async for piece in stream:
                    await queue.put(piece)
        except Exception as error:  # noqa: BLE001 - it is raised below
            await queue.put(error)
        else:
            await queue.put(None)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
