"""Takes a request from its tokenized prompts to its outputs, whichever API it came by.

Each choice gets a failover stream, which brings its tokens from decode workers, and an output
processor, which turns those tokens into outputs.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from opentelemetry.trace import Span

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import RequestError
from pdmesh.sampling.features import needed_features
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.inference_pb2 import GenerateResponse

from .admission import Admission
from .limits import context_overflow
from .preprocessor import PreparedRequest
from .quotas import Reservation
from .request import NUM_SEEDS, Request
from .routing.capabilities import UnsupportedError
from .routing.workers import Features
from .served_model import ServedModel
from .streaming.failover import ContextTooShortError, FailoverStream
from .streaming.shared_prompt import SharedPrompt
from .telemetry import span_attributes
from .telemetry.timelines import Timeline, Timelines
from .text.grammar_checker import as_client_error
from .text.output_processor import OutputProcessor
from .unsupported import as_invalid_parameter

MAX_UINT32 = 2**32 - 1
# These are what a running choice takes of the gateway's memory, in all the copies that it has.
BYTES_PER_PROMPT_TOKEN = 16
BYTES_PER_GRAMMAR_CHARACTER = 4
BYTES_PER_TOOL_PARAMETER = 128
BYTES_PER_OUTPUT_TOKEN = 128
BYTES_PER_LOGPROB = 64

Outputs = AsyncGenerator[GenerateResponse]


@dataclass(slots=True)
class Backlog:
    """Tells a reader that it is behind, so that it can send several outputs in one write."""

    has_next: bool = False
    """Whether the next output, or an error, will come without waiting."""


Generate = Callable[[PreparedRequest, Reservation, Span, Backlog | None], Outputs]
"""`ServingPipeline.generate`, which is all that a server needs of the pipeline."""


class ServingPipeline:
    def __init__(
        self,
        settings: GatewaySettings,
        model: ServedModel,
        admission: Admission,
        timelines: Timelines,
    ) -> None:
        self._settings = settings
        self._model = model
        self._admission = admission
        self._timelines = timelines

    async def generate(
        self,
        prepared: PreparedRequest,
        reservation: Reservation,
        span: Span,
        backlog: Backlog | None,
    ) -> Outputs:
        """Yields the choices' outputs as they come. Closing it cancels the request everywhere."""
        model = self._model
        request = prepared.request
        prompts = prepared.prompts
        span_attributes.describe_request(span, request, model.name)
        if backlog is None or request.num_choices > 1:
            backlog = Backlog()  # One choice can't tell when the next of several will come.
        interval = request.stream_interval or self._settings.stream_interval
        reservation.hold_answers(request.num_choices, self._num_bytes(prepared, interval))
        with self._timelines.recording(request.num_choices, reservation.admitted_at) as timelines:
            reservation.timelines = timelines
            self._check_context(request, prompts)
            if request.sampling.grammar:
                await model.grammars.check(request)
            shared = await self._share(prompts, request.cache_salt)
            choices = []
            for index, timeline in enumerate(timelines):
                prompt = shared[index // request.n]
                echo = prepared.echoes[index // request.n] if request.echo else b""
                processor = OutputProcessor(
                    request,
                    index,
                    prompt.token_ids,
                    model.tokenizer,
                    prepared.output_format,
                    interval,
                    echo,
                )
                choice = self._choice(request, prompt, processor, timeline, span, backlog)
                choices.append(choice)
            try:
                async with aclosing(merged(choices) if len(choices) > 1 else choices[0]) as outputs:
                    async for output in outputs:
                        yield output
            finally:
                span_attributes.describe_outcome(span, prompts, timelines)

    async def _share(self, prompts: Sequence[Sequence[int]], salt: str) -> list[SharedPrompt]:
        shared: list[SharedPrompt] = []
        for token_ids in prompts:
            if shared:
                await asyncio.sleep(0)  # A large batch would otherwise stall the event loop.
            shared.append(SharedPrompt(token_ids, salt))
            await self._model.router.prefix_index.prepare(shared[-1].tokenized)
        return shared

    def _check_context(self, request: Request, prompts: Sequence[Sequence[int]]) -> None:
        context = self._model.context_length()
        num_tokens = max(map(len, prompts))
        if context and num_tokens + (request.max_tokens or 1) > context:
            raise self._too_long(request, num_tokens)
        if context and num_tokens + request.min_tokens > context:
            reason = (
                f"{request.min_tokens} tokens after a prompt of {num_tokens} exceed the context"
            )
            raise context_overflow("min_tokens", reason, context)

    def _num_bytes(self, prepared: PreparedRequest, stream_interval: int) -> int:
        """Returns about the most memory that the request holds while its answers run."""
        request = prepared.request
        num_prompt_tokens = request.n * sum(map(len, prepared.prompts))
        context = self._model.context_length()
        tokens_per_output = min(stream_interval, request.max_tokens or context, context)
        num_output_tokens = request.num_choices * tokens_per_output
        if request.echo:
            num_output_tokens += num_prompt_tokens
        output_token_bytes = BYTES_PER_OUTPUT_TOKEN + request.logprobs_per_token * BYTES_PER_LOGPROB
        grammar_bytes = len(request.sampling.grammar) * BYTES_PER_GRAMMAR_CHARACTER
        parameter_keys = [key for types in prepared.output_format.tools.values() for key in types]
        return (
            sum(BYTES_PER_TOOL_PARAMETER + len(key) for key in parameter_keys)
            + request.num_choices * grammar_bytes
            + num_prompt_tokens * BYTES_PER_PROMPT_TOKEN
            + num_output_tokens * output_token_bytes
        )

    async def _choice(
        self,
        request: Request,
        prompt: SharedPrompt,
        processor: OutputProcessor,
        timeline: Timeline,
        span: Span,
        backlog: Backlog,
    ) -> Outputs:
        """Yields one choice's outputs. The last comes after its worker has been released."""
        model = self._model
        sampling = self._with_min_tokens(_choice_sampling(request, processor.index), request)
        features = needed_features(sampling, request.has_own_seed)
        message = self._decode_request(request, sampling)
        timeline.on_tokenized(len(prompt))
        stream = FailoverStream(
            model.router,
            self._settings,
            message,
            prompt,
            model.vocab_size,
            span,
            timeline,
            features,
        )
        try:
            with self._admission.tracking(stream):
                async with aclosing(stream.tokens()) as replies:
                    async for reply in replies:
                        if (output := processor.push(reply, prompt.scores)) is None:
                            continue
                        if output.finish_reason:
                            break
                        backlog.has_next = stream.num_ready >= processor.stream_interval
                        yield output
        except ContextTooShortError:
            if timeline.num_tokens:
                raise
            raise self._too_long(request, len(prompt), features) from None
        except UnsupportedError as error:
            raise as_invalid_parameter(error, request) from None
        except RequestError as error:
            raise as_client_error(error, request) from None
        assert output is not None
        backlog.has_next = False
        timeline.on_finish(output.finish_reason)
        yield output

    def _too_long(
        self, request: Request, num_prompt_tokens: int, features: Features = frozenset()
    ) -> RequestError:
        context = self._model.router.context_length(features)
        note = self._model.router.scope_note(features)
        field = request.prompt_field
        if num_prompt_tokens >= context:
            reason = f"its {num_prompt_tokens} tokens leave no room in the context"
        elif num_prompt_tokens + (request.max_tokens or 1) > context:
            field = request.max_tokens_field
            reason = (
                f"{request.max_tokens} tokens after a prompt of {num_prompt_tokens} exceed the "
                "context"
            )
        else:
            reason = f"its {num_prompt_tokens} tokens exceed the context of every prefill worker"
        return context_overflow(field, reason + note, context)

    def _with_min_tokens(self, sampling: SamplingParams, request: Request) -> SamplingParams:
        """As in vLLM, the end-of-sequence tokens are withheld even with `ignore_eos`."""
        if not request.min_tokens:
            return sampling
        model = self._model
        ending_ids = {*model.tokenizer.eos_ids, *request.stop_token_ids}
        return replace(
            sampling,
            min_tokens=min(request.min_tokens, MAX_UINT32),
            withheld_token_ids=[id_ for id_ in sorted(ending_ids) if id_ < model.vocab_size],
        )

    def _decode_request(self, request: Request, sampling: SamplingParams) -> DecodeGenerateRequest:
        eos_ids = set() if request.ignore_eos else self._model.tokenizer.eos_ids
        max_tokens = 0  # The failover stream takes zero for whatever the context leaves.
        if request.max_tokens is not None:
            # A worker samples one token even when the client wants only its prompt scored.
            max_tokens = max(1, min(request.max_tokens, MAX_UINT32))
        return DecodeGenerateRequest(
            request_id=request.id,
            sampling=sampling.to_proto(),
            max_tokens=max_tokens,
            stop_token_ids=eos_ids.union(request.stop_token_ids),
            priority=request.priority,
            tenant=request.tenant,
        )


def _choice_sampling(request: Request, index: int) -> SamplingParams:
    return replace(
        request.sampling,
        seed=(request.sampling.seed + index % request.n) % NUM_SEEDS,
        score_prompt=request.echo and request.sampling.logprobs is not None,
    )


async def merged(choices: Sequence[Outputs]) -> Outputs:
    """Yields the outputs of all choices as they come. The first choice to fail ends them all."""
    # None marks the end of one choice.
    queue: asyncio.Queue[GenerateResponse | Exception | None] = asyncio.Queue(len(choices))

    async def forward(choice: Outputs) -> None:
        try:
            async with aclosing(choice):
                async for output in choice:
                    await queue.put(output)
        except Exception as error:  # noqa: BLE001 - it is raised below
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = []
    try:
        for choice in choices:
            tasks.append(asyncio.create_task(forward(choice)))
            await asyncio.sleep(0)  # Starting hundreds in one turn of the loop would stall it.
        for _ in tasks:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
