"""Keeps work from a peer that keeps failing, and never for good. Time is passed in."""

FAILURES_TO_OPEN = 3
FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 10.0


class Breaker:
    """Opens at the third failure in a row. After a pause the peer gets one more try.

    If that fails it opens again, for twice as long. Any success resets it.
    """

    def __init__(self) -> None:
        self._failures = 0
        self._pause_s = FIRST_PAUSE_S
        self.open_until = float("-inf")

    def pause_left_s(self, now: float) -> float:
        return max(0.0, self.open_until - now)

    def on_failure(self, now: float) -> None:
        if self.pause_left_s(now):
            return  # It began before the breaker opened.
        self._failures += 1
        if self._failures >= FAILURES_TO_OPEN:
            self.open_until = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)

    def on_success(self) -> None:
        self._failures, self._pause_s, self.open_until = 0, FIRST_PAUSE_S, float("-inf")
