"""N-gram drafts, the choice of how far to draft, and the step costs behind that choice."""

from array import array

import pytest

from pdmesh.engine.scheduler.costs import FIRST_PROMPT_BUDGET, StepCosts
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.scheduler.speculation import Speculator, propose_ngram
from pdmesh.sampling.params import SamplingParams


@pytest.mark.parametrize(
    ("tokens", "draft_tokens"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 7, 7, 9, 2, 3, 8, 1, 2, 3], [7, 7, 7]),  # A longer match beats a later.
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1 << 8, 2 << 8, 0, 9, 1, 2], []),  # The bytes match, but not at a token boundary.
    ],
)
def test_ngram_drafts_what_followed_the_last_match(tokens, draft_tokens):
    assert propose_ngram(bytearray(array("I", tokens)), 3) == draft_tokens


@pytest.mark.parametrize("has_mtp_head", [False, True])
def test_drafting_stops_while_rejected_and_restarts_when_it_would_be_accepted(has_mtp_head):
    speculator = Speculator(has_mtp_head, 3)
    sequence = Sequence([5] * 9, SamplingParams(), 999)

    def final_depths(is_right):
        counts = []
        for _ in range(200):
            speculator.prepare(sequence, break_even=0.2)
            counts.append(len(sequence.draft_tokens))
            drawn = [5] * (len(sequence.draft_tokens) + 1) if is_right else [6]
            speculator.learn(sequence, drawn, [5] * sequence.num_to_draft)
            sequence.tokens += [5] * len(drawn)
        return set(counts[-20:])

    assert [final_depths(is_right) for is_right in (True, False, True)] == [{3}, {0}, {3}]


def costs_of(fixed_s, row_s):
    costs = StepCosts()
    for rows in [1, 2, 9, 16] * 20:
        costs.record(rows, 0, fixed_s + row_s * rows)
    return costs


def test_a_draft_token_needs_a_higher_acceptance_rate_in_a_busy_batch():
    costs = costs_of(0.010, 0.002)
    assert [costs.break_even(n) for n in (1, 20)] == pytest.approx([2 / 12, 40 / 50], rel=0.05)


def test_a_paced_prompt_gets_what_decoding_leaves_of_the_target_itl():
    costs = costs_of(0.010, 0.002)
    assert costs.prompt_budget(5, 0.1) == FIRST_PROMPT_BUDGET
    costs.record(5, 8, 0.020 + 8 * 0.004)
    assert costs.prompt_budget(5, 0.1) in (14, 15)
    assert costs.prompt_budget(5, 0.01) == 1
