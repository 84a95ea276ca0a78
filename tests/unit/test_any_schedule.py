"""The scheduler and its pools under any order of events, with no tensors.

A token's place in a page, or a state's slot, holds the tuple of all the tokens that went into it.
So a step can check that everything that it would read is its own sequence's.
"""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pdmesh.engine.limits import Limits
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.scheduler import Scheduler
from pdmesh.engine.sequence import Kind, Sequence, State
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.spans import NO_PAGE, segments

SIZE, PAGES, CHUNK, GUESSES = 4, 14, 10, 3
FULL, WINDOW = CacheGroup(1, 1, 8, 8), CacheGroup(1, 1, 8, 8, window=6)
STATE = CacheGroup(1, 1, 8, 0, kind=GroupKind.STATE)
MODELS = [(FULL,), (WINDOW,), (FULL, WINDOW), (FULL, STATE), (FULL, WINDOW, STATE)]


def next_token(tokens):
    return sum(tokens) % 2


class AnySchedule(RuleBasedStateMachine):
    @initialize(
        groups=st.sampled_from(MODELS),
        cache=st.booleans(),
        slots=st.sampled_from([1, 3]),
        seats=st.integers(1, 5),
        extra=st.integers(0, 2),
    )
    def start(self, groups, cache, slots, seats, extra):
        geometry = Geometry(SIZE, Layout.NHD, KvDtype.FLOAT32, groups)
        sizes = tuple(seats * slots + extra if pool.is_state else PAGES for pool in geometry.pools)
        self.limits = Limits(sizes, CHUNK, seats, 999, 2, extra, cache, slots, 2 * SIZE, GUESSES)
        self.scheduler, self.pools = Scheduler(geometry, self.limits), geometry.pools
        self.memory, self.works, self.quarantines, self.unfinished = {}, [], [], set()

    def places(self, pool, pages, tokens, salt, first, end):
        """Each place that these tokens have in a pool, with what it should hold."""
        if self.pools[pool].is_state:
            return {(pool, pages[pool][0]): (salt, *tokens[:end])}
        assert NO_PAGE not in pages[pool][first // SIZE : -(-end // SIZE)]
        return {
            (pool, pages[pool][at // SIZE], at % SIZE): (salt, *tokens[: at + 1])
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
        kind=st.sampled_from(Kind),
        salt=st.sampled_from(["", "", "tenant"]),
        peer_size=st.sampled_from([1, 16]),
    )
    def arrive(self, shared, own, new, kind, salt, peer_size):
        sequence = Sequence([1] * shared + own, Sampling(), new, kind, salt=salt)
        if kind is Kind.SENT:
            firsts = (pool.first_live_token(len(sequence.tokens)) for pool in self.pools)
            sequence.max_new_tokens, sequence.peer = 1, "peer"
            sequence.from_tokens = [first // peer_size * peer_size for first in firsts]
        self.submit(sequence)

    @precondition(lambda self: not self.works)
    @rule(guesses=st.lists(st.integers(0, 1), max_size=GUESSES), drafts=st.integers(0, GUESSES))
    def begin_a_step(self, guesses, drafts):
        for sequence in self.in_state(State.RUNNING):
            if not sequence.prompt_tokens_pending:
                sequence.guesses, sequence.num_drafts = guesses, drafts
        self.works = self.scheduler.schedule().works
        assert sum(work.span.rows for work in self.works if work.span.is_prompt) <= CHUNK
        while self.scheduler.retracted:
            old = self.scheduler.retracted.pop()
            self.unfinished.remove(old)
            left = old.max_cached_tokens + 1 - len(old.tokens)
            self.submit(
                Sequence(
                    old.tokens[:], Sampling(), left, old.kind, salt=old.salt, arrival=old.arrival
                )
            )

    @precondition(lambda self: self.works)
    @rule()
    def end_a_step(self):
        drawn = [self.compute(work) for work in self.works]
        for work, tokens in zip(self.works, drawn, strict=True):
            self.scheduler.finish(work, tokens)
            if work.sequence.state is State.RELEASED:
                self.unfinished.discard(work.sequence)
        self.works = []
        self.scheduler.admit()

    def compute(self, work):
        span, salt, drawn = work.span, work.sequence.salt, []
        tokens = work.sequence.tokens[: work.end] + work.guesses
        for at in range(work.end, span.end + 1) if work.samples else ():
            drawn.append(next_token(tokens[:at]))
            if drawn[-1:] != tokens[at : at + 1]:
                break
        for index, pool in enumerate(self.pools):
            if not pool.is_state:
                first, end = (
                    pool.first_live_token(span.start),
                    span.end + max(0, work.num_drafts - 1),
                )
                assert self.holds(self.places(index, span.pages, tokens, salt, first, span.start))
                self.memory |= self.places(
                    index, span.pages, tokens + [9] * GUESSES, salt, span.start, end
                )
                continue
            kept = work.end - work.start + max(0, len(drawn) - 1)
            for start, rows, source, target in segments(span, span.start, index, kept):
                assert self.memory.get((index, source), (salt,)) == (salt, *tokens[:start])
                self.memory[index, target] = salt, *tokens[: start + rows]
        return drawn

    @rule(count=st.integers(1, 25), guesses=st.lists(st.integers(0, 1), max_size=GUESSES))
    def run_on(self, count, guesses):
        for _ in range(count):
            self.end_a_step()
            self.begin_a_step(guesses, len(guesses))
            self.every_page_is_accounted_for()

    @precondition(lambda self: self.in_state(State.RECEIVING))
    @rule(arrives=st.sampled_from([True, True, False]), pool=st.integers(0, 2))
    def end_a_handoff(self, arrives, pool):
        sequence = self.in_state(State.RECEIVING)[0]
        known = sequence.pages, sequence.tokens, sequence.salt
        if not arrives:
            pool %= len(self.pools)
            self.quarantines.append(
                (pool, sequence.pages[pool][sequence.from_tokens[pool] // SIZE :][:2])
            )
            self.scheduler.quarantine(sequence, *self.quarantines[-1])
        if not arrives or sequence.max_new_tokens == 1:
            self.release(sequence)
            return
        for index, first in enumerate(sequence.from_tokens):
            self.memory |= self.places(index, *known, first, len(sequence.tokens))
        sequence.tokens.append(next_token(sequence.tokens))
        self.scheduler.resume(sequence)
        self.scheduler.admit()

    @precondition(lambda self: self.in_state(State.DONE))
    @rule()
    def read_a_sent_prompt(self):
        sequence = self.in_state(State.DONE)[0]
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
        owners = {*self.scheduler.admitted, *(work.sequence for work in self.works)}
        for index, allocator in enumerate(self.scheduler.allocators):
            used = {page for sequence in owners for page in sequence.pages[index]} - {NO_PAGE}
            withheld = [page for pool, pages in self.quarantines if pool == index for page in pages]
            assert not used & set(withheld)
            assert allocator.quarantined == len(withheld)
            assert 0 <= allocator.in_use - len(used) <= 2 * len(owners) * self.pools[index].is_state
            assert allocator.available + allocator.in_use + allocator.quarantined == allocator.total
        assert len(self.in_state(State.RUNNING)) <= self.limits.max_running
        assert len(self.scheduler.admitted) <= self.limits.max_running + self.limits.extra_slots

    def teardown(self):
        """Whatever has happened, everything finishes, and every pool is back at its baseline."""
        if not hasattr(self, "scheduler"):
            return
        while self.quarantines:
            self.a_late_read_lands()
        for _ in range(60 * len(self.unfinished) + 1):
            self.run_on(1, [1])
            while self.in_state(State.RECEIVING):
                self.end_a_handoff(True, 0)
            while self.in_state(State.DONE):
                self.read_a_sent_prompt()
            if not self.unfinished and not self.works:
                break
        assert not self.unfinished
        assert [a.available for a in self.scheduler.allocators] == list(self.limits.pool_pages)


TestAnySchedule = AnySchedule.TestCase
TestAnySchedule.settings = settings(deadline=None, derandomize=True, max_examples=300)
