"""A step: what the scheduler decides, what the ranks are sent, and what they answer."""

from dataclasses import dataclass, field
from typing import Self

from pdmesh.engine.sequence import Sampling, Sequence
from pdmesh.kv.spans import Span
from pdmesh.v1.sampling_pb2 import Token


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Entry:
    """A Work, as the ranks need it."""

    span: Span
    token_ids: list[int]
    sampling: Sampling | None
    """None unless it yields tokens."""
    next_token: int
    """The prompt's, if it doesn't."""
    num_drafts: int

    @classmethod
    def of(cls, work: Work) -> Self:
        tokens = work.sequence.tokens
        return cls(
            work.span,
            tokens[work.start : work.end] + work.guesses,
            work.sequence.sampling if work.samples else None,
            0 if work.samples else tokens[work.end],
            work.num_drafts,
        )


@dataclass(frozen=True)
class Batch:
    entries: list[Entry]
    arrived_pages: list[int] = field(default_factory=list)
    draft_steps: int = 0
    """The most that any entry asks for, on any of the replicas that step together."""


@dataclass(frozen=True)
class Outcome:
    """Of one entry."""

    tokens: list[Token] = field(default_factory=list)
    """Its guesses that were right, and one more."""
    drafts: list[int] = field(default_factory=list)
