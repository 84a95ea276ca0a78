"""Chooses each sequence's draft tokens, and how many of them a step verifies.

A draft token is accepted only if it is the token that sampling draws there, so no choice here
changes an answer. Each sequence has its own acceptance rate, and drafts only as far as that pays.
"""

from array import array
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pdmesh.engine.scheduler.sequence import Sequence

MAX_NGRAM = 4
MIN_NGRAM = 2
TOKEN_BYTES = array("I").itemsize

DECAY = 0.9
"""Each verified draft token multiplies the weight of the sequence's earlier ones by this."""
PRIOR_WEIGHT = 2.0
"""A sequence starts as if this many draft tokens had been verified, at one of these rates."""
MTP_PRIOR_RATE = 0.75
NGRAM_PRIOR_RATE = 0.5
BREAK_EVEN_MARGIN = 0.15
"""A draft token's chance of acceptance must be this much above the break-even rate."""
MAX_THRESHOLD = 0.9
"""A draft token with a better chance than this is verified, however costly its row is."""
PROBE_INTERVAL = 16
"""An MTP head that isn't paying still drafts one token in this many, to learn if it would again."""


def propose_ngram(history: bytearray, count: int) -> list[int]:
    """Returns the `count` tokens that followed the latest earlier match of the history's end.

    The history is a sequence's tokens as bytes, which can be searched at C's speed.
    """
    for ngram in range(MAX_NGRAM, MIN_NGRAM - 1, -1):
        suffix = history[-ngram * TOKEN_BYTES :]
        match = history.rfind(suffix, 0, len(history) - TOKEN_BYTES)
        while match > 0 and match % TOKEN_BYTES:  # The match starts in the middle of a token.
            match = history.rfind(suffix, 0, match + len(suffix) - 1)
        if match >= 0:
            start = match + len(suffix)
            following = array("I", history[start : start + count * TOKEN_BYTES]).tolist()
            # If they reach the history's end, the text is in a loop, and so they repeat.
            return (following * count)[:count]
    return []


@dataclass
class _DraftState:
    num_accepted: float
    num_verified: float = PRIOR_WEIGHT
    candidates: list[int] = field(default_factory=list)
    """The draft tokens for the next step, which may verify only the first few."""
    history: bytearray = field(default_factory=bytearray)
    """The sequence's tokens, for `propose_ngram`."""


class Speculator:
    def __init__(self, has_mtp_head: bool, max_draft_tokens: int) -> None:
        """Without an MTP head, draft tokens come from n-gram matches in the sequence itself."""
        self._has_mtp_head = has_mtp_head
        self._max_draft_tokens = max_draft_tokens
        self._states: WeakKeyDictionary[Sequence, _DraftState] = WeakKeyDictionary()

    def _state_of(self, sequence: Sequence) -> _DraftState:
        if sequence not in self._states:
            prior_rate = MTP_PRIOR_RATE if self._has_mtp_head else NGRAM_PRIOR_RATE
            self._states[sequence] = _DraftState(num_accepted=prior_rate * PRIOR_WEIGHT)
        return self._states[sequence]

    def prepare(self, sequence: Sequence, break_even: float) -> None:
        """Sets the draft tokens that a sequence's next step verifies, and how many it drafts."""
        state = self._state_of(sequence)
        threshold = min(break_even + BREAK_EVEN_MARGIN, MAX_THRESHOLD)
        acceptance_rate = state.num_accepted / state.num_verified
        # A draft token is accepted only if all those before it are.
        depth = 0
        while depth < self._max_draft_tokens and acceptance_rate ** (depth + 1) > threshold:
            depth += 1
        if self._has_mtp_head:
            is_probe = not depth and len(sequence.tokens) % PROBE_INTERVAL == 0
            sequence.num_to_draft = 1 if is_probe else depth
        else:
            state.history += array("I", sequence.tokens[len(state.history) // TOKEN_BYTES :])
            state.candidates = propose_ngram(state.history, min(depth + 1, self._max_draft_tokens))
        sequence.draft_tokens = state.candidates[:depth]

    def learn(self, sequence: Sequence, token_ids: list[int], new_drafts: list[int]) -> None:
        """Updates a sequence's acceptance rate from the tokens that its step drew.

        The last of them also judges, at no cost, a candidate that the step didn't verify.
        """
        state = self._state_of(sequence)
        for candidate, token in zip(state.candidates, token_ids, strict=False):
            state.num_verified = state.num_verified * DECAY + 1
            state.num_accepted *= DECAY
            if candidate == token:
                state.num_accepted += 1
        state.candidates = new_drafts
