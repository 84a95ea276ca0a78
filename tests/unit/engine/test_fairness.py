"""Who goes first on a busy replica: short prompts, priorities and tenants. Nobody starves."""

import itertools

import pytest

from pdmesh.engine.core import EngineCore
from pdmesh.engine.fair_queue import MAX_PASSES
from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.costs import MIN_ROWS_OF_A_REQUEST, StepCosts
from pdmesh.engine.scheduler.sequence import Sequence, SequenceState
from pdmesh.engine.scheduler.steps import SequenceOutput
from pdmesh.errors import RequestError
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Token
from tests.support.scheduling import arrive, scheduler_with, step, submit

ROOMY = {"pool_pages": (10_000,), "max_running": 99, "max_waiting": 999}
RECEIVED = {"kind": RequestKind.RECEIVED}


def order_of_finishing(scheduler, sequences):
    finished = []
    while step(scheduler):
        finished += [s for s in sequences if s.finish_reason and s not in finished]
    return finished


def test_a_short_prompt_passes_a_long_one_between_its_chunks_and_gets_a_step_to_itself():
    scheduler = scheduler_with(**ROOMY)
    submit(scheduler, 30)
    assert step(scheduler) == [(0, 10)]
    submit(scheduler, 2)
    assert [step(scheduler) for _ in range(3)] == [[(0, 2)], [(10, 20)], [(20, 30)]]


def test_prompts_of_one_length_fill_every_chunk_in_the_order_of_their_arrival():
    scheduler = scheduler_with(**ROOMY)
    for _ in range(2):
        submit(scheduler, 12)
    assert [step(scheduler) for _ in range(3)] == [[(0, 10)], [(10, 12), (0, 8)], [(8, 12)]]


def test_a_prompt_counts_as_short_if_most_of_it_is_cached():
    scheduler = scheduler_with(prefix_cache=True, **ROOMY)
    order_of_finishing(scheduler, [submit(scheduler, 100)])
    cold = submit(scheduler, 30, salt="another")
    cached = submit(scheduler, 102)
    assert order_of_finishing(scheduler, [cold, cached]) == [cached, cold]


def test_a_lower_priority_value_goes_first_whatever_the_length():
    scheduler = scheduler_with(**ROOMY)
    last = submit(scheduler, 10, priority=5)
    second = submit(scheduler, 20)
    first = submit(scheduler, 30, priority=-1)
    assert order_of_finishing(scheduler, [last, second, first]) == [first, second, last]


@pytest.mark.parametrize("passing", [{"prompt_tokens": 2}, {"prompt_tokens": 10, "priority": -1}])
def test_an_endless_stream_of_better_requests_starves_nobody(passing):
    scheduler = scheduler_with(**ROOMY)
    long = submit(scheduler, 50)
    for _ in range(5 * (MAX_PASSES + 1)):
        submit(scheduler, **passing)
        step(scheduler)
    assert long.finish_reason


def test_a_large_request_gets_its_pages_although_small_ones_keep_coming():
    scheduler = scheduler_with()
    submit(scheduler, 1, 3)
    step(scheduler)
    large = submit(scheduler, 63)
    for _ in range(3 * MAX_PASSES):
        submit(scheduler, 1, 3)
        step(scheduler)
    assert large.finish_reason


def test_tenants_get_equal_shares_of_prefill_whatever_they_send():
    scheduler = scheduler_with(**ROOMY)
    flood = [submit(scheduler, 5, tenant="a", priority=-9) for _ in range(200)]
    long = submit(scheduler, 1000, tenant="b")
    for _ in range(40):
        step(scheduler)
    assert sum(sequence.num_computed for sequence in flood) == pytest.approx(200, abs=10)
    assert long.num_computed == pytest.approx(200, abs=10)


def test_a_tenant_saves_up_no_claim_while_it_has_nothing_waiting():
    scheduler = scheduler_with(**ROOMY)
    early = submit(scheduler, 1000, tenant="a")
    for _ in range(30):
        step(scheduler)
    late = submit(scheduler, 1000, tenant="b")
    for _ in range(10):
        step(scheduler)
    assert (early.num_computed, late.num_computed) == (350, 50)


def test_the_next_free_place_on_decode_goes_to_the_tenant_that_has_had_less():
    scheduler = scheduler_with(**ROOMY | {"max_running": 1})
    running, *_ = (submit(scheduler, 4, 3, tenant="a", **RECEIVED) for _ in range(50))
    scheduler.admit()
    other = submit(scheduler, 40, 3, tenant="b", **RECEIVED)
    arrive(scheduler, running)
    order_of_finishing(scheduler, [running])
    assert scheduler.admitted == [other]


def test_a_queue_that_one_tenant_has_filled_still_takes_another_tenants_share():
    scheduler = scheduler_with(max_waiting=4)
    for tenant in "aaaabb":
        submit(scheduler, 1, tenant=tenant)
    for tenant in "ab":
        with pytest.raises(RequestError, match="max_queued_requests"):
            submit(scheduler, 1, tenant=tenant)


@pytest.mark.parametrize(
    "better",
    [
        {"prompt_tokens": 2},
        {"prompt_tokens": 40, "priority": -1},
        {"prompt_tokens": 40, "tenant": "b"},
    ],
)
def test_long_prompts_leave_places_for_the_handoffs_that_should_pass_them(better):
    scheduler = scheduler_with(max_receiving=8, **ROOMY)
    for _ in range(20):
        submit(scheduler, 40, 2, **RECEIVED)
    assert len(scheduler.admit()) == 6
    passing = [submit(scheduler, **better, new_tokens=2, **RECEIVED) for _ in range(3)]
    assert scheduler.admit() == passing[:2]


def test_a_long_handoff_starts_although_short_ones_keep_coming():
    scheduler = scheduler_with(max_receiving=1, **ROOMY)
    long = submit(scheduler, 40, 2, **RECEIVED)
    for num_passes in itertools.count():
        submit(scheduler, 2, 2, **RECEIVED)
        (admitted,) = scheduler.admit()
        if admitted is long:
            assert num_passes == MAX_PASSES
            break
        assert num_passes < MAX_PASSES
        scheduler.release(admitted)


def test_a_prefix_that_is_being_computed_is_not_computed_again_by_a_request_that_passes():
    scheduler = scheduler_with(prefix_cache=True, **ROOMY)
    first = Sequence([0] * 100 + [1] * 300, SamplingParams(), 1)
    scheduler.submit(first)
    step(scheduler)
    unrelated = submit(scheduler, 200, salt="another")
    passing = submit(scheduler, 102)
    order = order_of_finishing(scheduler, [first, unrelated, passing])
    assert order == [passing, unrelated, first]
    assert passing.num_cached >= 100 - scheduler.limits.chunk_tokens


def test_a_cached_prompt_does_not_wait_for_a_request_that_scores_the_same_prompt():
    scheduler = scheduler_with(prefix_cache=True, **ROOMY)
    order_of_finishing(scheduler, [submit(scheduler, 100)])
    scheduler.submit(Sequence([0] * 100, SamplingParams(score_prompt=True, answer_start=100), 1))
    step(scheduler)
    submit(scheduler, 98)
    assert step(scheduler) == [(96, 98)]


def first_retracted(scheduler):
    while not scheduler.retracted:
        assert step(scheduler)
    return scheduler.retracted[0]


def test_when_pages_run_out_the_least_urgent_request_is_retracted():
    scheduler = scheduler_with(pool_pages=(12,))
    older = submit(scheduler, 4, 40, priority=1)
    step(scheduler)
    urgent = submit(scheduler, 4, 40)
    assert first_retracted(scheduler) is older
    assert urgent.state is SequenceState.RUNNING


def test_when_pages_run_out_the_tenant_with_the_most_requests_gives_way():
    scheduler = scheduler_with(pool_pages=(20,))
    _, second = (submit(scheduler, 4, 40, tenant="a", priority=-9) for _ in range(2))
    step(scheduler)
    submit(scheduler, 4, 40, tenant="b")
    assert first_retracted(scheduler) is second


def test_a_request_with_many_choices_adds_few_rows_to_another_requests_steps():
    core = EngineCore(scheduler_with(**ROOMY | {"chunk_tokens": 99}), queue_timeout_s=1)
    choices = [submit(core.scheduler, 1, 99, request_id="wide") for _ in range(48)]
    step(core.scheduler)

    def widths(num_steps):
        """Runs steps that take as long as 12 rows, and their own rows."""
        found = []
        for _ in range(num_steps):
            planned = core.begin_step()
            outputs = [SequenceOutput([Token(id=7)]) for _ in planned.scheduled_sequences]
            core.end_step(planned, outputs, 0, 0.001 * (12 + len(outputs)))
            found.append(len(outputs))
        return found

    assert widths(3) == [48] * 3
    other = submit(core.scheduler, 1, 24, request_id="other")
    core.scheduler.admit()
    assert all(1 + MIN_ROWS_OF_A_REQUEST <= width <= 8 for width in widths(24))
    assert other.finish_reason
    lengths = [len(choice.tokens) for choice in choices]
    assert max(lengths) - min(lengths) <= 1
    assert widths(1) == [48]


def test_a_paced_prompt_moves_on_even_if_decoding_alone_misses_the_target_itl():
    costs = StepCosts()
    costs.record(decode_rows=1, prompt_tokens=0, step_s=0.4)
    costs.record(decode_rows=0, prompt_tokens=128, step_s=1.0)
    assert costs.prompt_budget(decode_rows=1, target_itl_s=0.1) == 12
