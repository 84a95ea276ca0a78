"""A circuit breaker, which keeps work from a failing peer, but never for good. It has no clock."""

from pdmesh.runtime.backoff import Backoff

FAILURES_TO_OPEN = 3
FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 10.0


class Breaker:
    """Opens at the third failure in a row. After a pause the peer gets one more try.

    If that try fails, the breaker opens again for twice as long. Any success resets it.
    """

    def __init__(self) -> None:
        self._failures = 0
        self._backoff = Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        self.open_until = float("-inf")

    def pause_left_s(self, now: float) -> float:
        return max(0.0, self.open_until - now)

    def on_failure(self, now: float) -> None:
        if self.pause_left_s(now):
            return  # The failed call began before the breaker opened.
        self._failures += 1
        if self._failures >= FAILURES_TO_OPEN:
            self.open_until = now + self._backoff.next_pause_s()

    def on_success(self) -> None:
        self._failures = 0
        self._backoff.reset()
        self.open_until = float("-inf")
