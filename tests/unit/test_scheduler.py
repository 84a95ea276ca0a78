import asyncio

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pdmesh.engine.engine import Engine
from pdmesh.engine.scheduler import Limits, Scheduler
from pdmesh.engine.sequence import Kind, Sampling, Sequence, State
from pdmesh.errors import Code, RequestError
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Token

GROUPS = (CacheGroup(1, 1, 8, 8), CacheGroup(1, 1, 8, 8, window=4))
GEOMETRY = Geometry(4, Layout.NHD, KvDtype.FLOAT32, GROUPS)


def scheduler_with(**limits):
    defaults = {"num_pages": 16, "chunk_tokens": 10, "max_running": 6, "max_waiting": 99}
    return Scheduler(GEOMETRY, Limits(**defaults | {"max_receiving": 2} | limits))


def submit(scheduler, prompt_tokens, new_tokens=1, **options):
    sequence = Sequence([0] * prompt_tokens, Sampling(), new_tokens, **options)
    scheduler.submit(sequence)
    return sequence


def step(scheduler, token=7):
    scheduler.admit()
    works = scheduler.schedule()
    for work in works:
        scheduler.finish(work, token if work.samples else None)
    return [(work.start, work.end) for work in works]


def test_a_long_prompt_is_cut_into_chunks_and_answers_go_on_beside_it():
    scheduler = scheduler_with()
    submit(scheduler, 2, 9)
    assert step(scheduler) == [(0, 2)]
    submit(scheduler, 23, 2)
    steps = [step(scheduler) for _ in range(4)]
    assert steps == [[(2, 3), (0, 10)], [(3, 4), (10, 20)], [(4, 5), (20, 23)], [(5, 6), (23, 24)]]


def test_an_answer_ends_at_a_stop_token_or_at_its_limit():
    scheduler = scheduler_with()
    stops, runs_out = submit(scheduler, 1, 5, stop_token_ids={7}), submit(scheduler, 1, 2)
    while step(scheduler):
        pass
    assert (stops.tokens, stops.finish_reason) == ([0, 7], FINISH_REASON_STOP)
    assert (runs_out.tokens, runs_out.finish_reason) == ([0, 7, 7], FINISH_REASON_LENGTH)


def test_small_requests_do_not_overtake_a_large_one_that_waits_for_pages():
    scheduler = scheduler_with()
    first, large, _ = submit(scheduler, 1, 30), submit(scheduler, 1, 64), submit(scheduler, 1)
    assert scheduler.admit() == [first]
    scheduler.release(first)
    assert scheduler.admit() == [large]


def test_reservations_that_wait_for_prefill_are_capped():
    scheduler = scheduler_with()
    received = [submit(scheduler, 4, 2, kind=Kind.RECEIVED) for _ in range(3)]
    assert scheduler.admit() == received[:2]
    received[0].tokens.append(7)
    scheduler.resume(received[0])
    assert scheduler.admit() == received[2:]
    assert step(scheduler) == [(4, 5)]


@pytest.mark.parametrize("prompt_tokens", [1, 16])
def test_a_peer_that_never_reads_leaves_room_for_the_others(prompt_tokens):
    scheduler = scheduler_with()
    for _ in range(8):
        submit(scheduler, prompt_tokens, kind=Kind.SENT, peer="stuck")
    healthy = submit(scheduler, 30, kind=Kind.SENT, peer="healthy")
    while step(scheduler):
        pass
    assert healthy.state is State.DONE


def test_a_full_queue_refuses():
    scheduler = scheduler_with(max_waiting=1)
    submit(scheduler, 1)
    with pytest.raises(RequestError, match="max_queued_requests") as raised:
        submit(scheduler, 1)
    assert raised.value.code is Code.OVERLOADED


async def test_a_request_that_waits_too_long_is_refused_and_leaves_the_queue():
    engine = Engine(scheduler_with(max_running=1), None, queue_timeout_s=0.01)
    async with engine.admitted(Sequence([0], Sampling(), 1)):
        with pytest.raises(RequestError, match="queue_timeout_s"):
            await engine.admitted(Sequence([0], Sampling(), 1)).__aenter__()
    assert engine.scheduler.waiting == engine.scheduler.admitted == []


async def test_pages_that_a_step_is_writing_go_to_nobody_until_it_ends():
    running, may_end = asyncio.Event(), asyncio.Event()

    async def run_step(works):
        running.set()
        await may_end.wait()
        return [Token(id=1) for _ in works]

    engine = Engine(scheduler_with(num_pages=1), run_step, queue_timeout_s=30)
    loop = asyncio.create_task(engine.run())
    async with engine.admitted(Sequence([0], Sampling(), 2)):
        await running.wait()
    second = engine.admitted(Sequence([0], Sampling(), 1, Kind.RECEIVED))
    entering = asyncio.create_task(second.__aenter__())
    overtook = (await asyncio.wait([entering], timeout=0.05))[0]
    may_end.set()
    assert not overtook
    assert (await entering).sequence.pages == [[0], [0]]
    loop.cancel()


class AnySchedule(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = scheduler_with()
        self.step, self.quarantines = [], []

    def receiving(self):
        return [s for s in self.scheduler.admitted if s.state is State.RECEIVING]

    @rule(prompt=st.integers(1, 40), new=st.integers(1, 20), kind=st.sampled_from(Kind))
    def arrive(self, prompt, new, kind):
        sent = kind is Kind.SENT
        submit(self.scheduler, prompt, 1 if sent else new, kind=kind, peer="p" * sent)
        self.scheduler.admit()

    @rule()
    def start_or_end_a_step(self):
        if self.step:
            for work in self.step:
                self.scheduler.finish(work, 7 if work.samples else None)
            self.step = []
        else:
            self.scheduler.admit()
            self.step = self.scheduler.schedule()
            assert sum(w.end - w.start for w in self.step if w.is_prompt) <= 10
            assert all(work.end <= 4 * len(work.sequence.pages[0]) for work in self.step)

    @precondition(lambda self: self.scheduler.admitted + self.scheduler.waiting)
    @rule(index=st.integers(0))
    def abandon(self, index):
        live = self.scheduler.admitted + self.scheduler.waiting
        self.scheduler.release(live[index % len(live)])

    @precondition(receiving)
    @rule(arrives=st.booleans())
    def end_a_handoff(self, arrives):
        sequence = self.receiving()[0]
        if arrives and sequence.max_new_tokens > 1:
            sequence.tokens.append(7)
            self.scheduler.resume(sequence)
        else:
            self.quarantines.append([pages[:2] for pages in sequence.pages])
            self.scheduler.quarantine(sequence, self.quarantines[-1])

    @precondition(lambda self: self.quarantines)
    @rule()
    def end_a_read(self):
        self.scheduler.lift_quarantine(self.quarantines.pop())

    @invariant()
    def every_page_has_one_owner(self):
        owners = {*self.scheduler.admitted, *(work.sequence for work in self.step)}
        for group, allocator in enumerate(self.scheduler.allocators):
            used = [page for sequence in owners for page in sequence.pages[group]]
            withheld = [page for pages in self.quarantines for page in pages[group]]
            assert len({*used, *withheld}) == len(used) + len(withheld) == 16 - allocator.free
            assert (allocator.in_use, allocator.quarantined) == (len(used), len(withheld))
        assert len(self.scheduler.admitted) <= 6


TestAnySchedule = AnySchedule.TestCase
TestAnySchedule.settings = settings(deadline=None, derandomize=True)
