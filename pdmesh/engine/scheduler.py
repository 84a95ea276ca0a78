"""Decides who gets pages and what each step computes. It holds no tensors and does no I/O.

    WAITING ──admit──▶ RUNNING ──last token──▶ DONE
       └─────admit──▶ RECEIVING ──resume──▶ RUNNING          any state ──release──▶ RELEASED

A sequence gets all the pages that it can need when it is admitted, so it never stalls for one.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from pdmesh.engine.sequence import Kind, Sequence, State, Work
from pdmesh.errors import Code, RequestError
from pdmesh.kv.allocator import PageAllocator, PageTable
from pdmesh.kv.geometry import Geometry

PEER_SHARE = 0.5
"""Of a prefill worker's pages and request slots, the most that one decode worker may hold."""


@dataclass(frozen=True)
class Limits:
    num_pages: int
    chunk_tokens: int
    max_running: int
    max_waiting: int
    max_receiving: int


class Scheduler:
    def __init__(self, geometry: Geometry, limits: Limits) -> None:
        self._geometry = geometry
        self.limits = limits
        self.allocators = [PageAllocator(limits.num_pages) for _ in geometry.groups]
        self.waiting: list[Sequence] = []
        self.admitted: list[Sequence] = []
        self._in_step: set[Sequence] = set()

    def submit(self, sequence: Sequence) -> None:
        if len(self.waiting) >= self.limits.max_waiting:
            raise RequestError(
                Code.OVERLOADED,
                f"{len(self.waiting)} requests are already waiting (max_queued_requests)",
            )
        self.waiting.append(sequence)

    def admit(self) -> list[Sequence]:
        """Gives pages to waiting sequences, oldest first, and returns those."""
        started: list[Sequence] = []
        over_quota: set[str] = set()
        backlog = _prompt_backlog(self.admitted)
        states = Counter(sequence.state for sequence in self.admitted)
        for sequence in self.waiting:
            num_pages = self._geometry.pages_for(sequence.max_cached_tokens)
            if len(self.admitted) >= self.limits.max_running:
                break
            if sequence.kind is Kind.RECEIVED:
                if states[State.RECEIVING] >= self.limits.max_receiving:
                    continue
            elif backlog >= self.limits.chunk_tokens:
                continue  # The next step is full, so its pages would only lie idle.
            elif sequence.peer in over_quota or self._exceeds_quota(sequence, num_pages):
                over_quota.add(sequence.peer)
                continue
            if any(allocator.free < num_pages for allocator in self.allocators):
                break  # Nothing overtakes it, or a large request could starve.
            sequence.pages = [allocator.allocate(num_pages) for allocator in self.allocators]
            sequence.state = State.RECEIVING if sequence.kind is Kind.RECEIVED else State.RUNNING
            states[sequence.state] += 1
            backlog += _prompt_backlog([sequence])
            self.admitted.append(sequence)
            started.append(sequence)
        if started:
            self.waiting = [s for s in self.waiting if s.state is State.WAITING]
        return started

    def _exceeds_quota(self, sequence: Sequence, num_pages: int) -> bool:
        """A peer's first request is exempt, so that any prompt that fits the pool can run."""
        held = [len(s.pages[0]) for s in self.admitted if s.peer and s.peer == sequence.peer]
        return bool(held) and (
            sum(held) + num_pages > PEER_SHARE * self.limits.num_pages
            or len(held) >= PEER_SHARE * self.limits.max_running
        )

    def resume(self, sequence: Sequence) -> None:
        """Starts decoding a sequence whose prompt has arrived, and has its first token."""
        sequence.num_computed = sequence.num_prompt_tokens
        sequence.state = State.RUNNING

    def schedule(self) -> list[Work]:
        """One token for each answer under way, and a chunk's worth of prompts."""
        step = []
        budget = self.limits.chunk_tokens
        for sequence in self.admitted:
            if sequence.state is not State.RUNNING:
                continue
            start, end = sequence.num_computed, len(sequence.tokens)
            if start < sequence.num_prompt_tokens:
                end = min(end, start + budget)
                budget -= end - start
            if end > start:
                step.append(Work(sequence, start, end, samples=end == len(sequence.tokens)))
        self._in_step = {work.sequence for work in step}
        return step

    def finish(self, work: Work, token_id: int | None) -> None:
        """Records one part of the step that has ended."""
        sequence = work.sequence
        self._in_step.remove(sequence)
        if sequence.state is State.RELEASED:
            self._free(sequence)
            return
        sequence.num_computed = work.end
        if token_id is not None:
            sequence.tokens.append(token_id)
            if sequence.finish_reason:
                sequence.state = State.DONE

    def release(self, sequence: Sequence) -> None:
        """Ends a sequence. Pages that a step is writing to are freed when the step ends."""
        if sequence.state is State.RELEASED:
            return
        (self.waiting if sequence.state is State.WAITING else self.admitted).remove(sequence)
        sequence.state = State.RELEASED
        if sequence.pages and sequence not in self._in_step:
            self._free(sequence)

    def quarantine(self, sequence: Sequence, pages: PageTable) -> None:
        """Ends a RECEIVING sequence, and withholds those of its pages that a read may reach."""
        kept = []
        for allocator, owned, unsafe in zip(self.allocators, sequence.pages, pages, strict=True):
            allocator.quarantine(unsafe)
            kept.append(sorted(set(owned) - set(unsafe)))
        sequence.pages = kept
        self.release(sequence)

    def lift_quarantine(self, pages: PageTable) -> None:
        for allocator, group_pages in zip(self.allocators, pages, strict=True):
            allocator.lift_quarantine(group_pages)

    def _free(self, sequence: Sequence) -> None:
        for allocator, pages in zip(self.allocators, sequence.pages, strict=True):
            allocator.release(pages)
        sequence.pages = ()

    @property
    def prompt_tokens_pending(self) -> int:
        return _prompt_backlog(self.admitted + self.waiting)


def _prompt_backlog(sequences: Iterable[Sequence]) -> int:
    local = (s for s in sequences if s.kind is not Kind.RECEIVED)
    return sum(max(0, s.num_prompt_tokens - s.num_computed) for s in local)
