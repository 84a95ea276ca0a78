"""Exponential back-off, for everything that retries."""


class Backoff:
    """Gives pauses that double from `first_s` up to `longest_s`. The caller does the waiting."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s = first_s
        self._longest_s = longest_s
        self._next_s = first_s

    def next_pause_s(self) -> float:
        pause_s = self._next_s
        self._next_s = min(2 * pause_s, self._longest_s)
        return pause_s

    def reset(self) -> None:
        self._next_s = self._first_s
