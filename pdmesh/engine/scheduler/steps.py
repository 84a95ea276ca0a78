"""A step: what the scheduler decides, what the ranks are sent, and what they return.

The classes that are made for every token aren't frozen, since that would triple their cost.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.kv.spans import TokenSpan
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Token


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's share of a step: its tokens from `start` to `end`, then its draft tokens."""

    sequence: Sequence
    span: TokenSpan
    draft_tokens: list[int] = field(default_factory=list)
    num_to_draft: int = 0
    masks: list[bytes] = field(default_factory=list)
    """The engine core adds these, if the sequence has a grammar."""

    @property
    def start(self) -> int:
        return self.span.start

    @property
    def end(self) -> int:
        return self.span.end - len(self.draft_tokens)

    @property
    def samples(self) -> bool:
        """Whether the step reaches the end of the prompt, and so yields a token."""
        return self.end >= self.sequence.num_prompt_tokens


@dataclass(frozen=True)
class SchedulerOutput:
    scheduled_sequences: list[ScheduledSequence]
    arrived_pages: list[int] = field(default_factory=list)
    """The pages of a latent first pool that handoffs have filled since the last step."""


@dataclass(slots=True)
class SequenceInput:
    """A ScheduledSequence, as the ranks need it."""

    span: TokenSpan
    token_ids: list[int]
    """This is empty in an overlapped step, whose one token the step before has yet to draw."""
    sampling: SamplingParams | None
    """This is None for a chunk that doesn't reach the prompt's end, and so draws no token."""
    next_token: int
    """The prompt token that follows such a chunk. The MTP head and scoring need it."""
    num_to_draft: int
    history: list[int] = field(default_factory=list)
    """All the tokens before the first that this step draws, if penalties need them."""
    key: int = 0
    """Identifies the request, in all of its steps."""
    num_scores: int | None = None
    """If the prompt is scored, how many top logprobs to report with each of its tokens."""
    masks: list[bytes] = field(default_factory=list)
    """The tokens that a grammar allows: first in the next place, then after each draft token."""

    @property
    def draft_tokens(self) -> list[int]:
        return self.token_ids[self.span.rows - self.span.num_draft_tokens :]

    @classmethod
    def of(cls, scheduled: ScheduledSequence) -> Self:
        sequence = scheduled.sequence
        tokens = sequence.tokens
        sampling = sequence.sampling
        end = scheduled.end
        samples = scheduled.samples
        is_scored = scheduled.span.is_prompt and sequence.is_scored
        return cls(
            scheduled.span,
            tokens[scheduled.start : end] + scheduled.draft_tokens,
            sampling if samples else None,
            next_token=0 if samples else tokens[end],
            num_to_draft=scheduled.num_to_draft,
            history=tokens[:end] if samples and sampling.has_penalty else [],
            key=sequence.arrival,
            num_scores=(sampling.logprobs or 0) if is_scored else None,
            masks=scheduled.masks if samples else [],
        )


class DecodeShape(NamedTuple):
    """What a CUDA graph must have room for."""

    rows: int
    has_draft_tokens: bool


def decode_shape(batches: Iterable[Iterable[TokenSpan]]) -> DecodeShape | None:
    """Returns the shape that fits each of the batches, or None unless they only decode."""
    max_rows = 0
    has_draft_tokens = False
    for spans in batches:
        rows = 0
        for span in spans:
            if not span.is_decode:
                return None
            rows += span.rows
            has_draft_tokens |= span.num_draft_tokens > 0
        max_rows = max(max_rows, rows)
    return DecodeShape(max_rows, has_draft_tokens)


@dataclass(frozen=True)
class ModelInput:
    """A SchedulerOutput, as the ranks need it."""

    sequences: list[SequenceInput]
    arrived_pages: list[int] = field(default_factory=list)
    draft_steps: int = 0
    """The largest `num_to_draft` on any of the replicas that step together."""
    shared_shape: DecodeShape | None = None
    """The shape of all their batches. They must replay the same graph, or none of them may."""


@dataclass(slots=True)
class SequenceOutput:
    """What a step yields for one SequenceInput."""

    tokens: list[Token] = field(default_factory=list)
    """The accepted draft tokens, and one more token."""
    new_draft_tokens: list[int] = field(default_factory=list)
    """The MTP head's draft tokens for the next step."""
    scores: list[Token] = field(default_factory=list)
    """The logprobs of the prompt tokens that the step's rows predict."""
    is_non_finite: bool = False
    """Whether the logits were NaN or infinite. Any token in `tokens` is then a stand-in."""
