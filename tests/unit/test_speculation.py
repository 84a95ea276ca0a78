from array import array

import pytest

from pdmesh.engine.costs import FIRST_SLICE, StepCosts
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.sequence import Sequence
from pdmesh.engine.speculation import Speculator, look_up


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 7, 7, 9, 2, 3, 8, 1, 2, 3], [7, 7, 7]),  # The longer match, not the later.
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1 << 8, 2 << 8, 0, 9, 1, 2], []),  # Its bytes match, one byte off.
    ],
)
def test_ngram_guesses_what_followed_before(tokens, guesses):
    assert look_up(bytearray(array("I", tokens)), 3) == guesses


@pytest.mark.parametrize("has_head", [False, True])
def test_guessing_stops_while_it_is_wrong_and_starts_again_when_it_would_be_right(has_head):
    speculator, sequence = Speculator(has_head, 3), Sequence([5] * 9, Sampling(), 999)

    def guesses_while(is_right):
        counts = []
        for _ in range(200):
            speculator.prepare(sequence, break_even=0.2)
            counts.append(len(sequence.guesses))
            drawn = [5] * (len(sequence.guesses) + 1) if is_right else [6]
            speculator.learn(sequence, drawn, [5] * sequence.num_drafts)
            sequence.tokens += [5] * len(drawn)
        return set(counts[-20:])

    assert [guesses_while(is_right) for is_right in (True, False, True)] == [{3}, {0}, {3}]


def costs_of(fixed_s, row_s):
    costs = StepCosts()
    for rows in [1, 2, 9, 16] * 20:
        costs.record(rows, 0, fixed_s + row_s * rows)
    return costs


def test_a_guess_must_be_likelier_in_a_batch_that_is_already_busy():
    costs = costs_of(0.010, 0.002)
    assert [costs.break_even(n) for n in (1, 20)] == pytest.approx([2 / 12, 40 / 50], rel=0.05)


def test_a_prompt_gets_what_the_answers_leave_of_the_gap():
    costs = costs_of(0.010, 0.002)
    assert costs.prompt_budget(5, 0.1) == FIRST_SLICE
    costs.record(5, 8, 0.020 + 8 * 0.004)
    assert costs.prompt_budget(5, 0.1) in (14, 15)
    assert costs.prompt_budget(5, 0.01) == 1
