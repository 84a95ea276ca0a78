"""Every replica's load, in arrays with a row for each, so that routing among thousands is quick."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
NEVER_CHOSEN = -(2.0**52)
"""This is earlier than any turn, and a turn's number can still be added to it exactly."""


class LoadTable:
    """A decode replica's load is counted in requests, and a prefill replica's in prompt tokens."""

    def __init__(self) -> None:
        self.sent: Array = np.zeros(0)
        """The load that this gateway has sent."""
        self.reported: Array = np.zeros(0)
        """The load that the worker has reported, which is late but covers other gateways."""
        self.last_turn: Array = np.zeros(0)
        """When the replica was last chosen, as a count of choices."""
        self.avoid_until: Array = np.zeros(0)
        """When the circuit breaker of the replica's worker closes, by the monotonic clock."""
        self._turns = itertools.count(1)
        self._free_rows: list[int] = []

    def __len__(self) -> int:
        return len(self.sent)

    def add_row(self) -> int:
        """Returns a row for a new replica. Of those never chosen, the oldest has the next turn."""
        if not self._free_rows:
            self._grow()
        row = self._free_rows.pop()
        self.sent[row] = 0
        self.reported[row] = 0
        self.last_turn[row] = NEVER_CHOSEN + next(self._turns)
        self.avoid_until[row] = -np.inf
        return row

    def _grow(self) -> None:
        old_size = len(self)
        padding = (0, old_size + 1)
        self.sent = np.pad(self.sent, padding)
        self.reported = np.pad(self.reported, padding)
        self.last_turn = np.pad(self.last_turn, padding)
        self.avoid_until = np.pad(self.avoid_until, padding)
        self._free_rows = list(reversed(range(old_size, len(self))))

    def free_row(self, row: int) -> None:
        self._free_rows.append(row)

    def take_turn(self, row: int) -> None:
        self.last_turn[row] = next(self._turns)

    def loads(self) -> Array:
        return np.maximum(self.sent, self.reported)
