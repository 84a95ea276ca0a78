"""A request's stay in the engine, with the spans that both roles record."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from opentelemetry.trace import Span

from pdmesh.engine.engine import Engine, Job, Progress
from pdmesh.engine.sequence import Sequence
from pdmesh.telemetry import tracing


@asynccontextmanager
async def admitted(
    engine: Engine, sequence: Sequence, queue_span: str, parent: Span
) -> AsyncIterator[Job]:
    async with AsyncExitStack() as stack:
        with tracing.span(queue_span, parent):
            job = await stack.enter_async_context(engine.admitted(sequence))
        yield job


def trace_chunk(progress: Progress, parent: Span) -> None:
    work = progress.work
    if work.span.is_prompt:
        attributes = {"pdmesh.start_token": work.start, "pdmesh.end_token": work.end}
        span = tracing.start_span("prefill.chunk", parent, attributes, start_ns=progress.started_ns)
        span.end(progress.ended_ns)
