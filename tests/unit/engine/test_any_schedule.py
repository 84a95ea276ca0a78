"""The scheduler and its pools under any order of events, with no tensors.

A token's place in a page, or a state's slot, holds the tuple of all the tokens that went into it.
So a step can check that everything that it would read is its own sequence's.
"""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence, SequenceState
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.spans import NO_PAGE, segments
from pdmesh.sampling.params import SamplingParams

PAGE_SIZE = 4
POOL_PAGES = 14
CHUNK_TOKENS = 10
MAX_DRAFT_TOKENS = 3
FULL = CacheGroup(1, 1, 8, 8)
WINDOW = CacheGroup(1, 1, 8, 8, window=6)
STATE = CacheGroup(1, 1, 8, 0, kind=GroupKind.STATE)
MODELS = [(FULL,), (WINDOW,), (FULL, WINDOW), (FULL, STATE), (FULL, WINDOW, STATE)]


def next_token(tokens):
    return sum(tokens) % 2


class AnySchedule(RuleBasedStateMachine):
    @initialize(
        groups=st.sampled_from(MODELS),
        prefix_cache=st.booleans(),
        slots_per_request=st.sampled_from([1, 3]),
        max_running=st.integers(1, 5),
        extra_slots=st.integers(0, 2),
    )
    def start(self, groups, prefix_cache, slots_per_request, max_running, extra_slots):
        geometry = Geometry(PAGE_SIZE, Layout.NHD, KvDtype.FLOAT32, groups)
        num_slots = max_running * slots_per_request + extra_slots
        self.limits = SchedulerLimits(
            pool_pages=tuple(num_slots if pool.is_state else POOL_PAGES for pool in geometry.pools),
            chunk_tokens=CHUNK_TOKENS,
            max_running=max_running,
            max_waiting=999,
            max_receiving=2,
            extra_slots=extra_slots,
            prefix_cache=prefix_cache,
            slots_per_request=slots_per_request,
            track_interval=2 * PAGE_SIZE,
            max_draft_tokens=MAX_DRAFT_TOKENS,
        )
        self.scheduler = Scheduler(geometry, self.limits)
        self.pools = geometry.pools
        self.memory = {}
        self.step = []
        self.quarantines = []
        self.unfinished = set()

    def places(self, pool, pages, tokens, salt, first, end):
        """Maps each place that these tokens have in a pool to what that place should hold."""
        if self.pools[pool].is_state:
            return {(pool, pages[pool][0]): (salt, *tokens[:end])}
        assert NO_PAGE not in pages[pool][first // PAGE_SIZE : -(-end // PAGE_SIZE)]
        return {
            (pool, pages[pool][at // PAGE_SIZE], at % PAGE_SIZE): (salt, *tokens[: at + 1])
            for at in range(first, end)
        }

    def holds(self, places):
        return places.items() <= self.memory.items()

    def in_state(self, state):
        return [s for s in self.scheduler.admitted if s.state is state]

    def submit(self, sequence):
        self.scheduler.submit(sequence)
        self.unfinished.add(sequence)
        self.scheduler.admit()

    def release(self, sequence):
        self.scheduler.release(sequence)
        self.unfinished.remove(sequence)
        self.scheduler.admit()

    @rule(
        shared=st.integers(0, 20),
        own=st.lists(st.integers(0, 1), min_size=1, max_size=6),
        new=st.sampled_from([1, 2, 9, 30, 30]),
        kind=st.sampled_from(RequestKind),
        salt=st.sampled_from(["", "", "tenant"]),
        peer_page_size=st.sampled_from([1, 16]),
        priority=st.sampled_from([0, 0, -1, 1]),
        tenant=st.sampled_from("aab"),
    )
    def arrive(self, shared, own, new, kind, salt, peer_page_size, priority, tenant):
        sequence = Sequence([1] * shared + own, SamplingParams(), new, kind, salt=salt)
        sequence.priority = priority
        sequence.tenant = tenant
        if kind is RequestKind.SENT:
            first_live_tokens = (pool.first_live_token(len(sequence.tokens)) for pool in self.pools)
            sequence.max_new_tokens = 1
            sequence.peer = "peer"
            sequence.from_tokens = [
                first // peer_page_size * peer_page_size for first in first_live_tokens
            ]
        self.submit(sequence)

    @precondition(lambda self: not self.step)
    @rule(
        draft_tokens=st.lists(st.integers(0, 1), max_size=MAX_DRAFT_TOKENS),
        num_to_draft=st.integers(0, MAX_DRAFT_TOKENS),
    )
    def begin_a_step(self, draft_tokens, num_to_draft):
        for sequence in self.in_state(SequenceState.RUNNING):
            if not sequence.prompt_tokens_pending:
                sequence.draft_tokens = draft_tokens
                sequence.num_to_draft = num_to_draft
        self.step = self.scheduler.schedule().scheduled_sequences
        spans = [scheduled.span for scheduled in self.step]
        assert sum(span.rows for span in spans if span.is_prompt) <= CHUNK_TOKENS
        while self.scheduler.retracted:
            old = self.scheduler.retracted.pop()
            self.unfinished.remove(old)
            left = old.max_cached_tokens + 1 - len(old.tokens)
            self.submit(
                Sequence(
                    old.tokens[:],
                    SamplingParams(),
                    left,
                    old.kind,
                    salt=old.salt,
                    arrival=old.arrival,
                    priority=old.priority,
                    tenant=old.tenant,
                    is_resumed=True,
                )
            )

    @precondition(lambda self: self.step)
    @rule()
    def end_a_step(self):
        drawn = [self.compute(scheduled) for scheduled in self.step]
        for scheduled, tokens in zip(self.step, drawn, strict=True):
            self.scheduler.finish(scheduled, tokens)
            if scheduled.sequence.state is SequenceState.RELEASED:
                self.unfinished.discard(scheduled.sequence)
        self.step = []
        self.scheduler.admit()

    def compute(self, scheduled):
        """Stands for the model: checks what the step reads, writes its KV, and draws tokens."""
        span = scheduled.span
        salt = scheduled.sequence.salt
        drawn = []
        tokens = scheduled.sequence.tokens[: scheduled.end] + scheduled.draft_tokens
        for at in range(scheduled.end, span.end + 1) if scheduled.samples else ():
            drawn.append(next_token(tokens[:at]))
            if drawn[-1:] != tokens[at : at + 1]:
                break
        for index, pool in enumerate(self.pools):
            if not pool.is_state:
                first = pool.first_live_token(span.start)
                end = span.end + max(0, scheduled.num_to_draft - 1)
                assert self.holds(self.places(index, span.pages, tokens, salt, first, span.start))
                self.memory |= self.places(
                    index, span.pages, tokens + [9] * MAX_DRAFT_TOKENS, salt, span.start, end
                )
                continue
            kept = scheduled.end - scheduled.start + max(0, len(drawn) - 1)
            for start, rows, source, target in segments(span, span.start, index, kept):
                assert self.memory.get((index, source), (salt,)) == (salt, *tokens[:start])
                self.memory[index, target] = salt, *tokens[: start + rows]
        return drawn

    @rule(
        count=st.integers(1, 25),
        draft_tokens=st.lists(st.integers(0, 1), max_size=MAX_DRAFT_TOKENS),
    )
    def run_steps(self, count, draft_tokens):
        for _ in range(count):
            self.end_a_step()
            self.begin_a_step(draft_tokens, len(draft_tokens))
            self.every_page_is_accounted_for()

    @precondition(lambda self: self.in_state(SequenceState.RECEIVING))
    @rule(arrives=st.sampled_from([True, True, False]), pool=st.integers(0, 2))
    def end_a_handoff(self, arrives, pool):
        sequence = self.in_state(SequenceState.RECEIVING)[0]
        known = sequence.pages, sequence.tokens, sequence.salt
        if not arrives:
            pool %= len(self.pools)
            first_page = sequence.from_tokens[pool] // PAGE_SIZE
            pages = sequence.pages[pool][first_page : first_page + 2]
            self.quarantines.append((pool, pages))
            self.scheduler.quarantine(sequence, pool, pages)
        if not arrives or sequence.max_new_tokens == 1:
            self.release(sequence)
            return
        for index, first in enumerate(sequence.from_tokens):
            self.memory |= self.places(index, *known, first, len(sequence.tokens))
        sequence.tokens.append(next_token(sequence.tokens))
        self.scheduler.resume(sequence)
        self.scheduler.admit()

    @precondition(lambda self: self.in_state(SequenceState.DONE))
    @rule()
    def read_a_sent_prompt(self):
        sequence = self.in_state(SequenceState.DONE)[0]
        known = sequence.pages, sequence.tokens, sequence.salt
        for index, first in enumerate(sequence.from_tokens):
            assert self.holds(self.places(index, *known, first, sequence.num_prompt_tokens))
        self.release(sequence)

    @precondition(lambda self: self.quarantines)
    @rule()
    def a_late_read_lands(self):
        pool, pages = self.quarantines.pop()
        self.memory |= {at: None for at in self.memory if at[0] == pool and at[1] in pages}
        self.scheduler.allocators[pool].lift_quarantine(pages)
        self.scheduler.admit()

    @precondition(lambda self: self.unfinished)
    @rule(index=st.integers(0))
    def abandon(self, index):
        self.release(sorted(self.unfinished, key=lambda s: s.arrival)[index % len(self.unfinished)])

    @rule(pool=st.integers(0, 2))
    def flush(self, pool):
        self.scheduler.allocators[pool % len(self.pools)].flush()

    @invariant()
    def every_page_is_accounted_for(self):
        in_step = {scheduled.sequence for scheduled in self.step}
        assert set(self.scheduler.sequences_in_step) == in_step
        owners = {*self.scheduler.admitted, *in_step}
        for index, allocator in enumerate(self.scheduler.allocators):
            used = {page for sequence in owners for page in sequence.pages[index]} - {NO_PAGE}
            withheld = [page for pool, pages in self.quarantines if pool == index for page in pages]
            assert not used & set(withheld)
            assert allocator.quarantined == len(withheld)
            most_checkpoints = 2 * len(owners) if self.pools[index].is_state else 0
            assert 0 <= allocator.in_use - len(used) <= most_checkpoints
            assert allocator.available + allocator.in_use + allocator.quarantined == allocator.total
        assert len(self.in_state(SequenceState.RUNNING)) <= self.limits.max_running
        assert len(self.scheduler.admitted) <= self.limits.max_running + self.limits.extra_slots

    def teardown(self):
        """Whatever has happened, everything finishes, and every pool is back at its baseline."""
        if not hasattr(self, "scheduler"):
            return
        while self.quarantines:
            self.a_late_read_lands()
        for _ in range(60 * len(self.unfinished) + 1):
            self.run_steps(1, [1])
            while self.in_state(SequenceState.RECEIVING):
                self.end_a_handoff(True, 0)
            while self.in_state(SequenceState.DONE):
                self.read_a_sent_prompt()
            if not self.unfinished and not self.step:
                break
        assert not self.unfinished
        assert [a.available for a in self.scheduler.allocators] == list(self.limits.pool_pages)


TestAnySchedule = AnySchedule.TestCase
TestAnySchedule.settings = settings(deadline=None, derandomize=True, max_examples=300)
