import asyncio
from contextlib import contextmanager

import pytest

from pdmesh.engine.core import EngineCore
from pdmesh.engine.loop import run_step_loop
from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.sequence import Sequence, SequenceState
from pdmesh.engine.scheduler.steps import SequenceOutput
from pdmesh.errors import Code, RequestError
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Token
from tests.support.scheduling import FULL, STATE, WINDOW, arrive, run, scheduler_with, step, submit


def test_a_long_prompt_is_cut_into_chunks_and_decoding_goes_on_beside_it():
    scheduler = scheduler_with()
    submit(scheduler, 2, 9)
    assert step(scheduler) == [(0, 2)]
    submit(scheduler, 23, 2)
    steps = [step(scheduler) for _ in range(4)]
    assert steps == [[(2, 3), (0, 10)], [(3, 4), (10, 20)], [(4, 5), (20, 23)], [(5, 6), (23, 24)]]


def test_an_answer_ends_at_a_stop_token_or_at_its_limit():
    scheduler = scheduler_with()
    stops = submit(scheduler, 1, 5, stop_token_ids={7})
    runs_out = submit(scheduler, 1, 2)
    while step(scheduler):
        pass
    assert (stops.tokens, stops.finish_reason) == ([0, 7], FINISH_REASON_STOP)
    assert (runs_out.tokens, runs_out.finish_reason) == ([0, 7, 7], FINISH_REASON_LENGTH)


def test_nothing_overtakes_the_first_in_the_queue_while_it_waits_for_pages():
    scheduler = scheduler_with()
    first = submit(scheduler, 1, 30)
    large = submit(scheduler, 63)
    _ = submit(scheduler, 1, priority=1)
    assert scheduler.admit() == [first]
    scheduler.release(first)
    assert scheduler.admit() == [large]


def test_reservations_that_wait_for_prefill_are_capped():
    scheduler = scheduler_with()
    received = [submit(scheduler, 4, 2, kind=RequestKind.RECEIVED) for _ in range(3)]
    assert scheduler.admit() == received[:2]
    arrive(scheduler, received[0])
    assert scheduler.admit() == received[2:]
    assert step(scheduler) == [(4, 5)]


@pytest.mark.parametrize("prompt_tokens", [1, 16])
def test_a_peer_that_never_reads_leaves_room_for_the_others(prompt_tokens):
    scheduler = scheduler_with()
    for _ in range(8):
        submit(scheduler, prompt_tokens, kind=RequestKind.SENT, peer="stuck")
    healthy = submit(scheduler, 30, kind=RequestKind.SENT, peer="healthy")
    while step(scheduler):
        pass
    assert healthy.state is SequenceState.DONE


def test_a_paced_prompt_takes_only_its_slice():
    scheduler = scheduler_with()
    submit(scheduler, 5, is_paced=True)
    submit(scheduler, 20)
    assert step(scheduler, paced_tokens=3) == [(0, 3), (0, 7)]


def test_requests_in_transfer_have_slots_of_their_own_and_wait_for_a_place():
    scheduler = scheduler_with(
        (FULL, STATE), (16, 4), max_running=1, extra_slots=1, slots_per_request=3
    )
    first, second, _ = (submit(scheduler, 4, 3, kind=RequestKind.RECEIVED) for _ in range(3))
    assert scheduler.admit() == [first, second]
    arrive(scheduler, first)
    arrive(scheduler, second)
    assert [step(scheduler) for _ in range(4)] == [[(4, 5)], [(5, 6)]] * 2
    assert scheduler.peak_running == 1


def test_pages_that_leave_a_window_are_freed():
    scheduler = scheduler_with((FULL, WINDOW), (99, 5))
    submit(scheduler, 200, 50)
    while step(scheduler):
        assert scheduler.allocators[1].in_use <= 2
    assert scheduler.allocators[1].free == 5


def test_when_pages_run_out_the_youngest_is_retracted_and_keeps_its_place():
    scheduler = scheduler_with(pool_pages=(12,), max_waiting=2)
    old = submit(scheduler, 4, 40)
    young = submit(scheduler, 4, 40)
    while not scheduler.retracted:
        assert step(scheduler)
    assert (scheduler.retracted, scheduler.admitted) == ([young], [old])
    newer = [submit(scheduler, 1), submit(scheduler, 1)]
    again = submit(scheduler, len(young.tokens), 9, arrival=young.arrival, is_resumed=True)
    assert scheduler.waiting == [again, *newer]


@pytest.mark.parametrize(
    ("length", "cached"), [(1, 0), (4, 0), (5, 4), (12, 8), (13, 12), (30, 12)]
)
def test_a_prompt_skips_whole_cached_pages_but_never_its_last_token(length, cached):
    scheduler = scheduler_with(prefix_cache=True)
    run(scheduler, 14)
    assert run(scheduler, length, salt="another").num_cached == 0
    assert run(scheduler, length).num_cached == cached


def test_a_hybrid_skips_to_a_checkpoint_and_takes_one_where_prompts_part():
    limits = {"prefix_cache": True, "slots_per_request": 3, "track_interval": 8, "chunk_tokens": 99}
    scheduler = scheduler_with((FULL, STATE), (99, 9), **limits)
    found = []
    for own in range(1, 4):
        scheduler.submit(sequence := Sequence([0] * 21 + [own] * 40, SamplingParams(), 1))
        step(scheduler)
        found.append(sequence.num_cached)
    assert found == [0, 0, 16]


def test_a_request_that_waits_for_a_place_gives_its_pages_to_the_one_that_has_it():
    scheduler = scheduler_with(max_running=1, extra_slots=1)
    older = submit(scheduler, 20, 2, kind=RequestKind.RECEIVED)
    younger = submit(scheduler, 4, 60)
    step(scheduler)
    arrive(scheduler, older)
    while step(scheduler):
        pass
    assert (scheduler.retracted, len(younger.tokens)) == ([older], 64)


@pytest.mark.parametrize(("drawn", "checkpoints"), [([1], 0), ([7, 7, 1], 1)])
def test_a_checkpoint_among_draft_tokens_is_kept_only_if_they_were_right(drawn, checkpoints):
    limits = {
        "prefix_cache": True,
        "slots_per_request": 3,
        "track_interval": 8,
        "max_draft_tokens": 3,
    }
    scheduler = scheduler_with((FULL, STATE), (16, 3), **limits)
    sequence = submit(scheduler, 5, 20)
    step(scheduler)
    sequence.draft_tokens = [7, 7, 7]
    (scheduled,) = scheduler.schedule().scheduled_sequences
    scheduler.finish(scheduled, drawn)
    assert [checkpoint.position for checkpoint in scheduled.span.checkpoints] == [8]
    assert scheduler.allocators[1].cached == checkpoints


def test_a_handoff_is_asked_only_for_what_each_pool_lacks():
    scheduler = scheduler_with(
        (FULL, WINDOW, STATE), (16, 16, 2), prefix_cache=True, track_interval=8
    )
    run(scheduler, 14)
    near, far = (submit(scheduler, length, 2, kind=RequestKind.RECEIVED) for length in (14, 30))
    scheduler.admit()
    assert (near.from_tokens, far.from_tokens) == ([12, 12, 0], [12, 24, 0])


def test_a_full_queue_refuses():
    scheduler = scheduler_with(max_waiting=1)
    submit(scheduler, 1)
    with pytest.raises(RequestError, match="max_queued_requests") as raised:
        submit(scheduler, 1)
    assert raised.value.code is Code.OVERLOADED


async def test_a_request_that_waits_too_long_is_refused_and_leaves_the_queue():
    core = EngineCore(scheduler_with(max_running=1), queue_timeout_s=0.01)
    async with core.admit(Sequence([0], SamplingParams(), 1)):
        with pytest.raises(RequestError, match="queue_timeout_s"):
            await core.admit(Sequence([0], SamplingParams(), 1)).__aenter__()
    assert core.scheduler.waiting == core.scheduler.admitted == []


async def test_pages_that_a_step_is_writing_go_to_nobody_until_it_ends():
    running = asyncio.Event()
    may_end = asyncio.Event()

    async def run_steps(steps):
        running.set()
        await may_end.wait()
        return [[SequenceOutput([Token(id=1)]) for _ in steps[0].scheduled_sequences]]

    core = EngineCore(scheduler_with(pool_pages=(1,)), queue_timeout_s=30)
    loop = asyncio.create_task(run_step_loop([core], run_steps))
    async with core.admit(Sequence([0], SamplingParams(), 2)):
        await running.wait()
    second = core.admit(Sequence([0], SamplingParams(), 1, RequestKind.RECEIVED))
    entering = asyncio.create_task(second.__aenter__())
    overtook = (await asyncio.wait([entering], timeout=0.05))[0]
    may_end.set()
    assert not overtook
    assert (await entering).sequence.pages == [[0]]
    loop.cancel()


async def test_an_engine_core_idles_only_without_steps_and_leaves_borrowed_cores_out_of_its_costs():
    events = []

    @contextmanager
    def while_idle():
        events.append("idle")
        yield
        events.append("woken")

    async def run_steps(steps):
        events.append("step")
        return [[SequenceOutput([Token(id=1)]) for _ in steps[0].scheduled_sequences]]

    core = EngineCore(scheduler_with(), 30, while_idle=while_idle, speedup=lambda: 1e9)
    loop = asyncio.create_task(run_step_loop([core], run_steps))
    await asyncio.sleep(0)
    async with core.admit(Sequence([0], SamplingParams(), 2)) as request:
        await request.progress()
    assert events == ["idle", "woken", "step", "step", "idle"]
    submit(core.scheduler, 1, 9)
    step(core.scheduler)
    assert core.spare_share == 0
    loop.cancel()
