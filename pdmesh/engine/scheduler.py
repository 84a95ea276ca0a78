"""Decides who is admitted and what each step computes. It holds no tensors and does no I/O.

    WAITING ──admit──▶ RUNNING ──last token──▶ RELEASED, or DONE if it is SENT
       └─────admit──▶ RECEIVING ──resume──▶ READY ──admit──▶ RUNNING
    any state ──release, or retraction──▶ RELEASED

An answer gets pages as it grows. When there are none, younger ones are retracted: they give
theirs up, and come back as new sequences in their old place in the queue. So the oldest always
moves.
"""

import bisect
from collections import Counter
from operator import attrgetter

from pdmesh.engine.limits import Limits
from pdmesh.engine.sequence import Kind, Sequence, State
from pdmesh.engine.steps import Step, Work
from pdmesh.engine.tables import Tables
from pdmesh.errors import Code, RequestError
from pdmesh.kv.geometry import Geometry, GroupKind
from pdmesh.kv.spans import Span

PEER_SHARE = 0.5
"""Of a prefill worker's pages and request slots, the most that one decode worker may hold."""
EXPECTED_GROWTH = 0.5
LONGEST_GROWTH = 512
"""Admission leaves room for that share of each answer's next tokens, up to this many."""

_AGE = attrgetter("arrival")


class Scheduler:
    def __init__(self, geometry: Geometry, limits: Limits) -> None:
        self.geometry = geometry
        self.limits = limits
        self.tables = Tables(geometry, limits)
        self.allocators = self.tables.allocators
        self.waiting: list[Sequence] = []
        self.admitted: list[Sequence] = []
        """Both are oldest first."""
        self.retracted: list[Sequence] = []
        """For the caller to take."""
        self.peak_running = 0
        self._in_step: Counter[Sequence] = Counter()
        """Each one's steps that are under way or queued."""
        self._arrived_pages: set[int] = set()

    def submit(self, sequence: Sequence) -> None:
        if len(self.waiting) >= self.limits.max_waiting and not sequence.is_resumed:
            raise RequestError(
                Code.OVERLOADED,
                f"{len(self.waiting)} requests are already waiting (max_queued_requests)",
            )
        needs = zip(self.tables.reservation(sequence), self.limits.pool_pages, strict=True)
        if any(count > total for count, total in needs):
            raise RequestError(Code.OVERLOADED, "its window is larger than this worker's pool")
        bisect.insort(self.waiting, sequence, key=_AGE)

    def admit(self) -> list[Sequence]:
        """Gives pages to waiting sequences, oldest first, and returns those."""
        limits, started, over_quota = self.limits, list[Sequence](), set[str]()
        states = Counter(sequence.state for sequence in self.admitted)
        running = states[State.RUNNING] + states[State.DONE]
        for sequence in self.admitted:
            if sequence.state is State.READY and running < limits.max_running:
                self.tables.seat(sequence)
                sequence.state, running = State.RUNNING, running + 1
        backlog = sum(s.prompt_tokens_pending for s in self.admitted) if self.waiting else 0
        for sequence in self.waiting:
            is_received = sequence.kind is Kind.RECEIVED
            if len(self.admitted) >= limits.max_running + limits.extra_slots:
                break
            if is_received:
                if states[State.RECEIVING] >= limits.max_receiving:
                    continue
            elif running >= limits.max_running:
                break
            elif backlog >= limits.chunk_tokens:
                continue  # The next step is full, so its pages would only lie idle.
            elif sequence.peer in over_quota or self._exceeds_quota(sequence):
                over_quota.add(sequence.peer)
                continue
            if not self.tables.admit(sequence, sum(map(self._growth, self.admitted))):
                break  # Nothing overtakes it, or a large request could starve.
            sequence.state = State.RECEIVING if is_received else State.RUNNING
            states[sequence.state] += 1
            running += not is_received
            backlog += sequence.prompt_tokens_pending
            bisect.insort(self.admitted, sequence, key=_AGE)
            started.append(sequence)
        if started:
            self.waiting = [s for s in self.waiting if s.state is State.WAITING]
        self.peak_running = max(self.peak_running, running)
        return started

    def _growth(self, sequence: Sequence) -> int:
        tokens = min(LONGEST_GROWTH, sequence.max_cached_tokens - len(sequence.tokens))
        return self.geometry.pages_for(int(max(0, tokens) * EXPECTED_GROWTH))

    def _exceeds_quota(self, sequence: Sequence) -> bool:
        """A peer's first request is exempt, so that any prompt that fits the pool can run."""
        held = [s for s in self.admitted if s.peer and s.peer == sequence.peer]
        if not held:
            return False
        pages = sum(
            self.tables.reservation(s)[0] or self.geometry.pages_for(s.num_prompt_tokens)
            for s in [*held, sequence]
        )
        return (
            pages > PEER_SHARE * self.limits.pool_pages[0]
            or len(held) >= PEER_SHARE * self.limits.max_running
        )

    def resume(self, sequence: Sequence) -> None:
        """Its prompt has arrived, and it has its first token."""
        sequence.num_computed, sequence.state = sequence.num_prompt_tokens, State.READY
        if self.geometry.groups[0].kind is GroupKind.LATENT:
            first = sequence.from_tokens[0] // self.geometry.page_size
            self._arrived_pages.update(sequence.pages[0][first:])
        self.tables.advance(sequence)

    def schedule(self, paced_tokens: int | None = None) -> Step:
        """A token for each answer under way, and a chunk's worth of prompts.

        Of that chunk, paced prompts get at most `paced_tokens`.
        """
        ends: dict[Sequence, int] = {}
        budget = self.limits.chunk_tokens
        paced = budget if paced_tokens is None else paced_tokens
        for sequence in list(self.admitted):
            if sequence.state is not State.RUNNING:
                continue
            start, end = sequence.num_computed, len(sequence.tokens)
            if start < sequence.num_prompt_tokens:
                end = min(end, start + (min(budget, paced) if sequence.is_paced else budget))
                budget -= end - start
                paced -= (end - start) * sequence.is_paced
            if end > start and self._make_room(sequence, end):
                ends[sequence] = end
        self._in_step = Counter(ends.keys())
        if not ends:
            return Step([])
        arrived, self._arrived_pages = sorted(self._arrived_pages), set()
        return Step([self._work(*pair) for pair in ends.items()], arrived)

    def is_in_step(self, sequence: Sequence) -> bool:
        return sequence in self._in_step

    def sequel(self, step: Step) -> list[Work] | None:
        """What follows the step under way, whatever tokens that draws. None if it depends on them.

        It must be the next token of the same answers. So a newcomer or a lack of pages waits for
        an ordinary step, and an answer that meets a stop token wastes one row.
        """
        if any(s.state is State.RUNNING and s not in self._in_step for s in self.admitted):
            return None
        works = []
        for work in step.works:
            sequence, end = work.sequence, work.end + 1
            if work.span.is_prompt or work.guesses or sequence.sampling.needs_history:
                return None
            if sequence.state is State.RUNNING and end <= sequence.max_cached_tokens:
                if self.tables.is_at_checkpoint(work.end) or not self.tables.cover(sequence, end):
                    return None
                works.append(Work(sequence, Span(work.end, end, sequence.pages, False)))
        return works

    def queue(self, sequel: list[Work]) -> Step:
        self._in_step.update(work.sequence for work in sequel)
        return Step(sequel)

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """False if it must wait for others to end, or was itself retracted."""
        while not self.tables.cover(sequence, end):
            later = self.admitted[self.admitted.index(sequence) + 1 :]
            victims = [s for s in self.admitted if s.state is State.READY]
            victims += [s for s in later if s.state is State.RUNNING and s.kind is not Kind.SENT]
            if not victims and len(self.admitted) > 1:
                return False
            # Alone, it lacks pages only because of quarantine, and waits in the queue instead.
            victim = max(victims, key=_AGE, default=sequence)
            self.release(victim)
            self.retracted.append(victim)
            if victim is sequence:
                return False
        return True

    def _work(self, sequence: Sequence, end: int) -> Work:
        """Guesses and drafts get the pages that are left, and nobody is retracted for them."""
        guesses, num_drafts = list[int](), 0
        if end == len(sequence.tokens) and (sequence.guesses or sequence.num_drafts):
            room = sequence.max_cached_tokens - end
            guesses = sequence.guesses[:room]
            if not self.tables.cover(sequence, end + len(guesses)):
                guesses = guesses[: -end % self.geometry.page_size]
            num_drafts = min(sequence.num_drafts, room - len(guesses))
            if num_drafts and not self.tables.cover(sequence, end + len(guesses) + num_drafts - 1):
                num_drafts = 1  # The first draft writes nothing beyond the guesses.
        return Work(sequence, self.tables.span(sequence, end, len(guesses)), guesses, num_drafts)

    def finish(self, work: Work, token_ids: list[int]) -> int:
        """Records one part of the step that has ended. Returns how many of its tokens count."""
        sequence, count = work.sequence, 0
        if queued := self._in_step.pop(sequence) - 1:
            self._in_step[sequence] = queued
        if sequence.state is State.RELEASED:
            if not queued:
                self.tables.free(sequence)
            return 0
        while count < len(token_ids) and not sequence.finish_reason:
            sequence.tokens.append(token_ids[count])
            count += 1
        sequence.num_computed = work.end + max(0, count - 1)
        self.tables.advance(sequence)
        if sequence.finish_reason:
            sequence.state = State.DONE
            if sequence.kind is not Kind.SENT:
                self.release(sequence)
        return count

    def release(self, sequence: Sequence) -> None:
        """Ends a sequence. Pages that a step is writing to are freed when the step ends."""
        if sequence.state is State.RELEASED:
            return
        (self.waiting if sequence.state is State.WAITING else self.admitted).remove(sequence)
        sequence.state = State.RELEASED
        if sequence.pages and sequence not in self._in_step:
            self.tables.free(sequence)

    def quarantine(self, sequence: Sequence, pool: int, pages: list[int]) -> None:
        """Ends a RECEIVING sequence, and withholds those of its pages that a read may reach."""
        self.tables.quarantine(sequence, pool, pages)
        self.release(sequence)

    @property
    def prompt_tokens_pending(self) -> int:
        return sum(sequence.prompt_tokens_pending for sequence in self.admitted + self.waiting)
