"""Chooses what each sequence guesses, and how far.

A guess is kept only if it is the token that sampling draws there, so no choice here changes an
answer. Each sequence has its own record of being right, and guesses only as far as that pays.
"""

from array import array
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pdmesh.engine.sequence import Sequence

LONGEST_MATCH = 4
SHORTEST_MATCH = 2
TOKEN_BYTES = array("I").itemsize
MEMORY = 0.9
PROBE_TOKENS = 16
"""A head that isn't paying still drafts one token in this many, to learn if it would again."""
EXTRA_ODDS = 0.15
HIGHEST_BAR = 0.9


def look_up(history: bytearray, count: int) -> list[int]:
    """What followed the last time that the history's end occurred in it."""
    for length in range(
        LONGEST_MATCH * TOKEN_BYTES, SHORTEST_MATCH * TOKEN_BYTES - 1, -TOKEN_BYTES
    ):
        end, limit = history[-length:], len(history) - TOKEN_BYTES
        while (at := history.rfind(end, 0, limit)) > 0 and at % TOKEN_BYTES:
            limit = at + length - 1
        if at >= 0:
            after = array("I", history[at + length : at + length + count * TOKEN_BYTES]).tolist()
            return (after * count)[:count]  # If it reaches the end, it is a loop.
    return []


@dataclass
class _Record:
    right: float
    tried: float = 2.0
    candidates: list[int] = field(default_factory=list)
    history: bytearray = field(default_factory=bytearray)


class Speculator:
    def __init__(self, has_head: bool, max_guesses: int) -> None:
        """Without a head, guesses are looked up in the sequence itself."""
        self._has_head = has_head
        self._max_guesses = max_guesses
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def _record(self, sequence: Sequence) -> _Record:
        if sequence not in self._records:
            self._records[sequence] = _Record(right=1.5 if self._has_head else 1.0)
        return self._records[sequence]

    def prepare(self, sequence: Sequence, break_even: float) -> None:
        """Sets what it should check, and draft, in its next step."""
        record, bar = self._record(sequence), min(break_even + EXTRA_ODDS, HIGHEST_BAR)
        odds = record.right / record.tried
        worth = sum(odds**depth > bar for depth in range(1, self._max_guesses + 1))
        if self._has_head:
            sequence.num_drafts = worth or int(len(sequence.tokens) % PROBE_TOKENS == 0)
        else:
            record.history += array("I", sequence.tokens[len(record.history) // TOKEN_BYTES :])
            record.candidates = look_up(record.history, min(worth + 1, self._max_guesses))
        sequence.guesses = record.candidates[:worth]

    def learn(self, sequence: Sequence, token_ids: list[int], drafts: list[int]) -> None:
        """The step's last token also judges a candidate that wasn't checked, for nothing."""
        record = self._record(sequence)
        for candidate, token in zip(record.candidates, token_ids, strict=False):
            record.right = record.right * MEMORY + (candidate == token)
            record.tried = record.tried * MEMORY + 1
        record.candidates = drafts
