"""Waits for reads on the transports whose libraries can only be polled."""

import time
from collections.abc import Callable

MIN_SLEEP_S = 5e-5
MAX_SLEEP_S = 0.05
SHARE_OF_TIME_LEFT = 1 / 8
"""Before a read is expected to end, the poller sleeps for this share of the time until then."""
SHARE_OF_TIME_WAITED = 1 / 50
"""It sleeps for at least this share of the wait so far, so that a hung read costs little CPU."""
LARGE_READ_BYTES = 1 << 20
"""A smaller read's time is mostly latency, and says little about the link's speed."""


class Poller:
    """Waits for one link's reads without taking a core."""

    def __init__(self) -> None:
        self._seconds_per_byte = 0.0

    def wait(self, has_ended: Callable[[], bool], num_bytes: int) -> None:
        """Polls more often as the read nears its end, as predicted from the last large read."""
        started = time.monotonic()
        expected_s = self._seconds_per_byte * num_bytes
        while not has_ended():
            waited_s = time.monotonic() - started
            left_s = expected_s - waited_s
            sleep_s = max(left_s * SHARE_OF_TIME_LEFT, waited_s * SHARE_OF_TIME_WAITED)
            time.sleep(min(MAX_SLEEP_S, MIN_SLEEP_S + sleep_s))
        if num_bytes >= LARGE_READ_BYTES:
            self._seconds_per_byte = (time.monotonic() - started) / num_bytes
