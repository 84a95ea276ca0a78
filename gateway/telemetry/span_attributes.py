"""Sets a request's span attributes, by OpenTelemetry's GenAI conventions, without its text."""

from collections.abc import Sequence

from opentelemetry.trace import Span

from ..request import Request
from .timelines import Timeline

MAX_REPORTED_TOKENS = 2**32
"""A client's `max_tokens` can be any number, and an attribute's must fit in 64 bits."""


def describe_request(span: Span, request: Request, model_name: str) -> None:
    if not span.is_recording():
        return
    sampling = request.sampling
    span.set_attributes(
        {
            "pdmesh.request_id": request.id,
            "gen_ai.operation.name": "chat" if request.chat else "text_completion",
            "gen_ai.provider.name": "pdmesh",
            "gen_ai.request.model": model_name,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.request.choice.count": request.n,
            "gen_ai.response.id": request.id,
            "gen_ai.response.model": model_name,
        }
    )
    if request.max_tokens is not None:
        span.set_attribute(
            "gen_ai.request.max_tokens", min(request.max_tokens, MAX_REPORTED_TOKENS)
        )


def describe_outcome(
    span: Span, prompts: Sequence[Sequence[int]], timelines: Sequence[Timeline]
) -> None:
    outcomes = [timeline.outcome for timeline in timelines if timeline.outcome]
    span.set_attributes(
        {
            "gen_ai.usage.input_tokens": sum(map(len, prompts)),
            "gen_ai.usage.output_tokens": sum(timeline.num_tokens for timeline in timelines),
            "gen_ai.response.finish_reasons": outcomes,
        }
    )
