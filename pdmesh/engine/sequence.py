"""A request as the engine sees it."""

import enum
import itertools
import math
from dataclasses import dataclass, field
from typing import Self

from pdmesh.errors import invalid
from pdmesh.v1 import sampling_pb2

MAX_LOGPROBS = 20
_ARRIVALS = itertools.count()


def next_arrival(is_resumed: bool = False) -> int:
    """A place in the queue. A request that a client is already reading goes before new ones."""
    return next(_ARRIVALS) - (is_resumed << 62)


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
    READY = enum.auto()
    """Its prompt has arrived, and it waits for a place among those that run."""
    RUNNING = enum.auto()
    DONE = enum.auto()
    """It is SENT and computed, and keeps its pages until it is released."""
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
    salt: str = ""
    arrival: int = field(default_factory=next_arrival)
    """The older goes first. A request that comes back keeps its number."""
    is_resumed: bool = False
    """Whether it was admitted before, and so is never refused for a full queue."""
    is_paced: bool = False
    """Whether its prompt is cut into slices that don't stall the answers under way."""
    from_tokens: list[int] = field(default_factory=list)
    """By pool, where its handoff starts. The decode side's admission decides it."""
    state: State = State.WAITING
    pages: list[list[int]] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """Of its first pages, as far as they have been needed."""
    num_computed: int = 0
    """Tokens whose KV is in its pages."""
    num_cached: int = 0
    """Those of them that it found there."""
    guesses: list[int] = field(default_factory=list)
    """Tokens that its next step should check, if there is room."""
    num_drafts: int = 0
    """Guesses that its next step should make, if there is room."""
    num_prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)

    @property
    def max_cached_tokens(self) -> int:
        """The last token is never fed back, so it needs no room."""
        return self.num_prompt_tokens + self.max_new_tokens - 1

    @property
    def prompt_tokens_pending(self) -> int:
        """Those that this worker has yet to compute."""
        return (
            0 if self.kind is Kind.RECEIVED else max(0, self.num_prompt_tokens - self.num_computed)
        )

    @property
    def finish_reason(self) -> sampling_pb2.FinishReason.ValueType:
        num_new = len(self.tokens) - self.num_prompt_tokens
        if num_new and self.tokens[-1] in self.stop_token_ids:
            return sampling_pb2.FINISH_REASON_STOP
        if num_new >= self.max_new_tokens:
            return sampling_pb2.FINISH_REASON_LENGTH
        return sampling_pb2.FINISH_REASON_UNSPECIFIED
