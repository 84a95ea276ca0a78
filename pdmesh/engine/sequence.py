"""A request as the engine sees it."""

import enum
import itertools
from dataclasses import dataclass, field

from pdmesh.engine.sampling import Sampling
from pdmesh.v1 import sampling_pb2

_ARRIVALS = itertools.count()


def next_arrival(is_resumed: bool = False) -> int:
    """A place in the queue. A request that a client is already reading goes before new ones."""
    return next(_ARRIVALS) - (is_resumed << 62)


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


@dataclass(eq=False, slots=True, weakref_slot=True)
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
    request_id: str = ""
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
    scores: list[sampling_pb2.Token] = field(default_factory=list)
    """Of the prompt's tokens so far, if it `is_scored`."""
    num_prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)

    @property
    def is_scored(self) -> bool:
        """One that comes back with part of its answer has already reported its scores."""
        return self.sampling.score_prompt and self.num_prompt_tokens == self.sampling.answer_start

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
