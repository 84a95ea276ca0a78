"""A step: what the scheduler decides, what the ranks are sent, and what they answer.

What is made for every token isn't frozen, since that would triple the cost of making it.
"""

from dataclasses import dataclass, field
from typing import Self

from pdmesh.engine.sampling import Sampling
from pdmesh.engine.sequence import Sequence
from pdmesh.kv.spans import Span
from pdmesh.v1.sampling_pb2 import Token


@dataclass(slots=True)
class Work:
    """One sequence's share of a step: its tokens from `start` to `end`, then its guesses."""

    sequence: Sequence
    span: Span
    guesses: list[int] = field(default_factory=list)
    num_drafts: int = 0

    @property
    def start(self) -> int:
        return self.span.start

    @property
    def end(self) -> int:
        return self.span.end - len(self.guesses)

    @property
    def samples(self) -> bool:
        """Whether it reaches the end of the prompt, so that the step yields a token."""
        return self.end >= self.sequence.num_prompt_tokens


@dataclass(frozen=True)
class Step:
    works: list[Work]
    arrived_pages: list[int] = field(default_factory=list)
    """Those of the first pool that handoffs have filled since the last step."""


@dataclass(slots=True)
class Entry:
    """A Work, as the ranks need it."""

    span: Span
    token_ids: list[int]
    """Empty if its one token is what the step before this is still to draw."""
    sampling: Sampling | None
    """None unless it yields tokens."""
    next_token: int
    """The prompt's, if it doesn't."""
    num_drafts: int
    history: list[int] = field(default_factory=list)
    """Every token before the first that it draws, if its sampling needs those."""
    key: int = 0
    """The same in each of its request's steps."""
    num_scores: int | None = None
    """If its prompt is scored, the likeliest tokens to report with each."""

    @property
    def guesses(self) -> list[int]:
        return self.token_ids[self.span.rows - self.span.num_guesses :]

    @classmethod
    def of(cls, work: Work) -> Self:
        sequence, tokens, sampling = work.sequence, work.sequence.tokens, work.sequence.sampling
        return cls(
            work.span,
            tokens[work.start : work.end] + work.guesses,
            sampling if work.samples else None,
            0 if work.samples else tokens[work.end],
            work.num_drafts,
            tokens[: work.end] if work.samples and sampling.needs_history else [],
            sequence.arrival,
            (sampling.logprobs or 0) if work.span.is_prompt and sequence.is_scored else None,
        )


@dataclass(frozen=True)
class Batch:
    entries: list[Entry]
    arrived_pages: list[int] = field(default_factory=list)
    draft_steps: int = 0
    """The most that any entry asks for, on any of the replicas that step together."""


@dataclass(slots=True)
class Outcome:
    """Of one entry."""

    tokens: list[Token] = field(default_factory=list)
    """Its guesses that were right, and one more."""
    drafts: list[int] = field(default_factory=list)
    scores: list[Token] = field(default_factory=list)
    """Of the prompt tokens that its rows predict."""
    error: str = ""
    """Why its grammar allows no token. The one that it has is then a stand-in."""
