"""A request as the engine sees it."""

import enum
from dataclasses import dataclass, field

from pdmesh.engine.request import RequestKind, next_arrival
from pdmesh.kv.geometry import Geometry
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1 import sampling_pb2


class SequenceState(enum.Enum):
    WAITING = enum.auto()
    """The sequence is in the queue, and has no pages."""
    RECEIVING = enum.auto()
    """The sequence has pages, which a handoff is filling."""
    READY = enum.auto()
    """The prompt's KV has arrived, and the sequence waits for a place among those that run."""
    RUNNING = enum.auto()
    DONE = enum.auto()
    """A SENT sequence has been computed, and keeps its pages until it is released."""
    RELEASED = enum.auto()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    tokens: list[int]
    """The prompt, then the answer so far."""
    sampling: SamplingParams
    max_new_tokens: int
    kind: RequestKind = RequestKind.LOCAL
    stop_token_ids: frozenset[int] = frozenset()
    peer: str = ""
    """The decode worker whose quota a SENT sequence counts against."""
    salt: str = ""
    """Only sequences with the same salt share cached pages."""
    request_id: str = ""
    arrival: int = field(default_factory=next_arrival)
    """It orders requests by age, oldest first. A request keeps it when it comes back as a new
    sequence, so it also serves the ranks as the request's key."""
    priority: int = 0
    tenant: str = ""
    is_resumed: bool = False
    """Whether the request was admitted before, and so is never refused for a full queue."""
    is_paced: bool = False
    """Whether the prompt is cut into slices that are too short to stall decoding sequences."""
    awaits_mask: bool = False
    """Whether its grammar's next mask is not ready. It then keeps its pages, and sits out steps."""
    from_tokens: list[int] = field(default_factory=list)
    """For each pool, the token at which the handoff starts. Admission on decode decides it."""
    state: SequenceState = SequenceState.WAITING
    pages: list[list[int]] = field(default_factory=list)
    """A page table for each pool."""
    keys: list[bytes] = field(default_factory=list)
    """The prefix-cache keys of the first pages, as far as they have been needed."""
    num_computed: int = 0
    """How many tokens have their KV in the pages."""
    num_cached: int = 0
    """How many of the computed tokens were found in the prefix cache."""
    num_expected_cached: int = 0
    """How many tokens the prefix cache had when the sequence joined the queue."""
    draft_tokens: list[int] = field(default_factory=list)
    """The draft tokens that the next step should verify, if there are pages for them."""
    num_to_draft: int = 0
    """How many tokens the MTP head should draft in the next step, if there are pages for them."""
    scores: list[sampling_pb2.Token] = field(default_factory=list)
    """The logprobs of the prompt's tokens so far, if the sequence `is_scored`."""
    num_prompt_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)

    @property
    def is_scored(self) -> bool:
        """A request that comes back with part of its answer has already reported its scores."""
        return self.sampling.score_prompt and self.num_prompt_tokens == self.sampling.answer_start

    @property
    def max_cached_tokens(self) -> int:
        """The last token is never fed back to the model, so it needs no KV."""
        return self.num_prompt_tokens + self.max_new_tokens - 1

    @property
    def prompt_tokens_pending(self) -> int:
        """How many prompt tokens this worker has yet to compute."""
        if self.kind is RequestKind.RECEIVED:
            return 0
        return max(0, self.num_prompt_tokens - self.num_computed)

    @property
    def prompt_tokens_left(self) -> int:
        """How many prompt tokens must yet be computed or received, as far as is known."""
        if self.state in (SequenceState.WAITING, SequenceState.RECEIVING):
            return self.num_prompt_tokens - max(self.num_computed, self.num_expected_cached)
        return max(0, self.num_prompt_tokens - self.num_computed)

    def first_kept_token(self, geometry: Geometry, pool: int, num_computed: int) -> int:
        """Returns the first token that a pool must still hold once `num_computed` are computed.

        Tokens before the window stay if a decode worker with larger pages has asked for them.
        """
        first_live = geometry.pools[pool].first_live_token(num_computed)
        if self.kind is RequestKind.SENT and pool < len(self.from_tokens):
            return min(first_live, self.from_tokens[pool])
        return first_live

    @property
    def finish_reason(self) -> sampling_pb2.FinishReason.ValueType:
        num_new = len(self.tokens) - self.num_prompt_tokens
        if num_new and self.tokens[-1] in self.stop_token_ids:
            return sampling_pb2.FINISH_REASON_STOP
        if num_new >= self.max_new_tokens:
            return sampling_pb2.FINISH_REASON_LENGTH
        return sampling_pb2.FINISH_REASON_UNSPECIFIED
