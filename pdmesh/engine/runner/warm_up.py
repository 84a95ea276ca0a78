"""Runs made-up steps before a worker is ready, so that no request waits for a kernel to compile.

A kernel's variant depends on whether every sequence has one token, and on thresholds in the
number of rows that are powers of two. So doubling the batch meets every variant.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.spans import TokenSpan
from pdmesh.sampling.params import SamplingParams

SAMPLING = SamplingParams(temperature=1.0, top_p=0.9, logprobs=1)


def _doubling_up_to(limit: int) -> list[int]:
    return [1 << power for power in range((limit - 1).bit_length())] + [limit]


@dataclass(frozen=True)
class WarmUp:
    """Its steps write to the first page of each pool, so it must run before any is handed out."""

    geometry: Geometry
    limits: SchedulerLimits
    context_length: int
    vocab_size: int
    has_mtp_drafts: bool

    def run(self, runner: ModelRunner) -> None:
        """All ranks that step together must call this at once."""
        for lengths in self._batches():
            sequences = [self._sequence(key, length) for key, length in enumerate(lengths)]
            runner.run(ModelInput(sequences, draft_steps=sequences[0].num_to_draft))

    def _batches(self) -> Iterator[list[int]]:
        """Yields the number of tokens in each of a batch's sequences."""
        limits = self.limits
        for num_sequences in _doubling_up_to(limits.max_running):
            yield [1] * num_sequences
        max_rows = limits.chunk_tokens + limits.max_running * (1 + limits.max_draft_tokens)
        for num_rows in _doubling_up_to(max_rows):
            longest = max(1, self.context_length - 1)  # A draft token needs a position too.
            yield [min(longest, num_rows - first) for first in range(0, num_rows, longest)]

    def _sequence(self, key: int, length: int) -> SequenceInput:
        geometry = self.geometry
        pages = [
            [0] if pool.is_state else [0] * geometry.pages_for(length + 1)
            for pool in geometry.pools
        ]
        # The tokens differ, or they would all go to the same few experts.
        token_ids = [(key + position) % self.vocab_size for position in range(length)]
        return SequenceInput(
            TokenSpan(0, length, pages),
            token_ids,
            SAMPLING,
            next_token=0,
            num_to_draft=1 if self.has_mtp_drafts else 0,
            key=key,
            num_scores=0 if length > 1 else None,
        )
