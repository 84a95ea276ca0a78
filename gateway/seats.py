"""What routing reads of every replica, in arrays, so that a choice among thousands is quick."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]
COLUMNS = ["sent", "reported", "last_turn", "avoid_until"]
NEVER_USED = -(2.0**52)


class SeatTable:
    """A replica's load is requests on decode, and prompt tokens on prefill."""

    sent: Numbers
    """This gateway's part of the load."""
    reported: Numbers
    """The worker's report is late, but covers other gateways."""
    last_turn: Numbers
    avoid_until: Numbers

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._free: list[int] = []
        for name in COLUMNS:
            setattr(self, name, np.zeros(0))

    def __len__(self) -> int:
        return len(self.sent)

    def add(self) -> int:
        """A row for a new replica. Those that were never used take turns by age."""
        if not self._free:
            size = len(self)
            self._free = list(range(2 * size, size - 1, -1))
            for name in COLUMNS:
                setattr(self, name, np.pad(getattr(self, name), (0, size + 1)))
        row = self._free.pop()
        self.sent[row] = self.reported[row] = 0
        self.last_turn[row], self.avoid_until[row] = NEVER_USED + next(self._turns), -np.inf
        return row

    def remove(self, row: int) -> None:
        self._free.append(row)

    def take_turn(self, row: int) -> None:
        self.last_turn[row] = next(self._turns)
