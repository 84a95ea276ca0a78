"""The circuit breaker that keeps work from a failing peer."""

from pdmesh.rpc.breaker import LONGEST_PAUSE_S, Breaker


def test_a_breaker_opens_at_three_failures_in_a_row_and_never_for_long():
    breaker = Breaker()
    now = 0.0
    for succeeds in (False, False, True, False, False):
        if succeeds:
            breaker.on_success()
        else:
            breaker.on_failure(now)
        assert not breaker.pause_left_s(now)
    pauses = []
    for _ in range(10):
        for _ in range(5):  # Requests that were running together count once.
            breaker.on_failure(now)
        pauses.append(breaker.pause_left_s(now))
        now += pauses[-1]
    assert (pauses[:3], pauses[-1]) == ([0.25, 0.5, 1.0], LONGEST_PAUSE_S)
    breaker.on_success()
    breaker.on_failure(now)
    assert not breaker.pause_left_s(now)
