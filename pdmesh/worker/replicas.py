"""A role's way into the engine: checks on a request, the choice of a replica, and admission."""

import itertools
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from opentelemetry.trace import Span

from pdmesh.engine.interface import AdmittedRequest, LoadedModel, Progress, Replica
from pdmesh.engine.request import EngineRequest
from pdmesh.errors import invalid
from pdmesh.sampling.features import feature_names, needed_features
from pdmesh.sampling.params import SamplingParams
from pdmesh.telemetry import tracing


class ReplicaSet:
    def __init__(self, model: LoadedModel) -> None:
        self.all = list(model.replicas)
        self.for_transfers = [replica.transfer for replica in self.all]
        self.vocab_size = model.vocab_size
        self._context_length = model.context_length
        self._missing_features = frozenset(model.missing_features)
        self._turns = itertools.count()

    def choose(self, index: int | None) -> Replica:
        """Returns the replica that the gateway chose, or the least loaded. Equals take turns."""
        if index is not None:
            if index >= len(self.all):
                raise invalid("replica", f"is {index}, and there are {len(self.all)}")
            return self.all[index]
        first = next(self._turns) % len(self.all)
        return min(self.all[first:] + self.all[:first], key=lambda replica: replica.num_requests)

    def check_prompt(self, token_ids: Sequence[int], max_new_tokens: int = 0) -> None:
        """Refuses a prompt that the model can't take, or can't continue for that many tokens."""
        if not token_ids:
            raise invalid("token_ids", "the prompt is empty")
        self.check_vocabulary("token_ids", token_ids)
        num_tokens = len(token_ids) + max_new_tokens
        if num_tokens > self._context_length:
            message = f"{num_tokens} tokens exceed the context of {self._context_length}"
            raise invalid("token_ids", message)

    def check_vocabulary(self, field: str, token_ids: Iterable[int]) -> None:
        if (largest := max(token_ids, default=0)) >= self.vocab_size:
            raise invalid(field, f"{largest} is outside the vocabulary of {self.vocab_size}")

    async def prepare_sampling(self, sampling: SamplingParams, replica: Replica) -> None:
        """Refuses parameters that would otherwise fail in the middle of a step."""
        if missing := needed_features(sampling, has_own_seed=False) & self._missing_features:
            raise invalid("sampling", f"this worker lacks {', '.join(feature_names(missing))}")
        self.check_vocabulary("logit_bias", sampling.logit_bias)
        self.check_vocabulary("withheld_token_ids", sampling.withheld_token_ids)
        if sampling.grammar:
            await replica.prepare_grammar(sampling.grammar)


@asynccontextmanager
async def admit_traced(
    replica: Replica, request: EngineRequest, span_name: str, parent: Span
) -> AsyncIterator[AdmittedRequest]:
    """Admits the request, with a span for its wait in the queue."""
    async with AsyncExitStack() as stack:
        with tracing.span(span_name, parent):
            admitted = await stack.enter_async_context(replica.admit(request))
        yield admitted


def trace_prompt_chunk(progress: Progress, parent: Span) -> None:
    attributes = {"pdmesh.start_token": progress.start, "pdmesh.end_token": progress.end}
    span = tracing.start_span("prefill.chunk", parent, attributes, start_ns=progress.started_ns)
    span.end(progress.ended_ns)
