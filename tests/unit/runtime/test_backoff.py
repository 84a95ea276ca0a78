"""The shared back-off, and the circuit breaker's use of it."""

from pdmesh.rpc.breaker import FAILURES_TO_OPEN, Breaker
from pdmesh.runtime.backoff import Backoff


def test_pauses_double_up_to_the_longest_and_stay_there():
    backoff = Backoff(first_s=0.25, longest_s=1.5)
    assert [backoff.next_pause_s() for _ in range(5)] == [0.25, 0.5, 1.0, 1.5, 1.5]


def test_a_reset_starts_again_from_the_first_pause():
    backoff = Backoff(first_s=1, longest_s=8)
    for _ in range(9):
        backoff.next_pause_s()
    backoff.reset()
    assert [backoff.next_pause_s() for _ in range(2)] == [1, 2]


def test_a_breaker_opens_for_longer_after_each_failed_try_until_a_success():
    def pauses_s(breaker, num_failures):
        found = []
        for now in range(0, 100 * num_failures, 100):
            breaker.on_failure(now)
            found.append(breaker.pause_left_s(now))
        return found

    breaker = Breaker()
    assert pauses_s(breaker, 10) == [0, 0, 0.25, 0.5, 1, 2, 4, 8, 10, 10]
    breaker.on_success()
    assert pauses_s(breaker, FAILURES_TO_OPEN) == [0, 0, 0.25]
