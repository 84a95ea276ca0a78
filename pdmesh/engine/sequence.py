"""A request as the engine sees it, and what the engine reports about it."""

import enum
import math
from dataclasses import dataclass, field
from typing import Self

from pdmesh.errors import invalid
from pdmesh.kv.allocator import PageTable, Span
from pdmesh.v1 import sampling_pb2

MAX_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    """See the Sampling message."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise invalid("temperature", f"must be 0 or more, and is {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise invalid("top_p", f"must be above 0 and at most 1, and is {self.top_p}")
        if self.logprobs is not None and not 0 <= self.logprobs <= MAX_LOGPROBS:
            raise invalid("logprobs", f"must be from 0 to {MAX_LOGPROBS}, and is {self.logprobs}")

    def to_proto(self) -> sampling_pb2.Sampling:
        return sampling_pb2.Sampling(**vars(self))

    @classmethod
    def from_proto(cls, message: sampling_pb2.Sampling) -> Self:
        logprobs = message.logprobs if message.HasField("logprobs") else None
        return cls(message.temperature, message.top_k, message.top_p or 1.0, message.seed, logprobs)


class Kind(enum.Enum):
    """Who computes a sequence's prompt, and for whom."""

    LOCAL = enum.auto()
    """This worker, which then writes the answer."""
    RECEIVED = enum.auto()
    """A prefill worker; this worker writes the answer."""
    SENT = enum.auto()
    """This worker, which then holds the pages for a decode worker."""


class State(enum.Enum):
    WAITING = enum.auto()
    RECEIVING = enum.auto()
    """It has pages, which a handoff is filling."""
    RUNNING = enum.auto()
    DONE = enum.auto()
    """It has its last token, and keeps its pages until it is released."""
    RELEASED = enum.auto()


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    """The prompt, then the answer so far."""
    sampling: Sampling
    max_new_tokens: int
    kind: Kind = Kind.LOCAL
    stop_token_ids: frozenset[int] = frozenset()
    peer: str = ""
    """For a SENT sequence, whose quota its pages count against."""
    state: State = State.WAITING
    pages: PageTable = ()
    num_computed: int = 0
    """Tokens whose KV is in its pages."""
    num_prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)

    @property
    def max_cached_tokens(self) -> int:
        """The last token is never fed back, so it needs no room."""
        return self.num_prompt_tokens + self.max_new_tokens - 1

    @property
    def finish_reason(self) -> sampling_pb2.FinishReason.ValueType:
        num_new = len(self.tokens) - self.num_prompt_tokens
        if num_new and self.tokens[-1] in self.stop_token_ids:
            return sampling_pb2.FINISH_REASON_STOP
        if num_new >= self.max_new_tokens:
            return sampling_pb2.FINISH_REASON_LENGTH
        return sampling_pb2.FINISH_REASON_UNSPECIFIED


@dataclass(frozen=True)
class Work:
    """One sequence's share of a step: its tokens from `start` to `end`."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    """Whether they are its last, so that the step yields a token."""

    @property
    def is_prompt(self) -> bool:
        return self.start < self.sequence.num_prompt_tokens


@dataclass(frozen=True)
class Batch:
    """A step as the ranks need it."""

    token_ids: list[int]
    spans: list[Span]
    wanted: list[int]
    """Indices of the spans that yield a token."""
    samplings: list[Sampling]
    """One for each of those."""

    @classmethod
    def of(cls, step: list[Work]) -> Self:
        return cls(
            [id_ for work in step for id_ in work.sequence.tokens[work.start : work.end]],
            [Span(work.start, work.end, work.sequence.pages, work.is_prompt) for work in step],
            [index for index, work in enumerate(step) if work.samples],
            [work.sequence.sampling for work in step if work.samples],
        )
