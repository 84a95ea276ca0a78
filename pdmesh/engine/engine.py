"""Admits a replica's requests, and begins and ends their steps.

The scheduler is touched only from the event loop, and steps run elsewhere.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from pdmesh.engine.costs import StepCosts
from pdmesh.engine.scheduler import Scheduler
from pdmesh.engine.sequence import Kind, Sequence, State
from pdmesh.engine.speculation import Speculator
from pdmesh.engine.steps import Outcome, Step, Work
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.v1.sampling_pb2 import FinishReason, Token


@dataclass(slots=True)
class Progress:
    """What one step did for one sequence."""

    work: Work
    tokens: list[Token]
    finish_reason: FinishReason.ValueType
    started_ns: int
    ended_ns: int


class RetractedError(Exception):
    """The sequence has lost its pages. Its request should come back as a new one."""


class Job:
    """A sequence in the engine. Its queue is bounded by its chunks and its token limit."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.has_pages = asyncio.Event()
        self.queue: asyncio.Queue[Progress | Exception] = asyncio.Queue()

    async def progress(self) -> Progress:
        if isinstance(progress := await self.queue.get(), Exception):
            raise progress
        return progress


@dataclass
class Engine:
    """One replica's. `run_together` drives it."""

    scheduler: Scheduler
    queue_timeout_s: float
    speculator: Speculator | None = None
    target_gap_s: float = 0.1
    overlaps: bool = False
    """Whether a step may be queued behind the one under way."""
    on_change: Callable[[], None] = lambda: None
    while_idle: Callable[[], AbstractContextManager[None]] = nullcontext
    speedup: Callable[[], float] = lambda: 1.0
    """By borrowed cores. They can go at any time, so costs are reckoned without them."""
    has_work: asyncio.Event = field(default_factory=asyncio.Event)
    counts: Counter[str] = field(default_factory=Counter)
    """Under their names in WorkerStatus."""
    step: Step | None = None
    """The one under way."""
    _costs: StepCosts = field(default_factory=StepCosts)
    _step_ended: asyncio.Event = field(default_factory=asyncio.Event)
    _jobs: dict[Sequence, Job] = field(default_factory=dict)

    @property
    def num_requests(self) -> int:
        return len(self.scheduler.waiting) + len(self.scheduler.admitted)

    @property
    def answering(self) -> list[Sequence]:
        running = (s for s in self.scheduler.admitted if s.state is State.RUNNING)
        return [sequence for sequence in running if not sequence.prompt_tokens_pending]

    @property
    def spare_share(self) -> float:
        """Of its time, what the answers under way leave for paced prompts."""
        return self._costs.spare_share(len(self.answering), self.target_gap_s)

    def _paced_tokens(self, answering: list[Sequence], rows: int) -> int | None:
        """After a handoff, the second token waits for the step under way and then for its own."""
        if any(
            s.kind is Kind.RECEIVED and s.num_computed == s.num_prompt_tokens for s in answering
        ):
            return 0
        if rows or any(s.kind is Kind.RECEIVED for s in self.scheduler.admitted):
            return self._costs.prompt_budget(rows, self.target_gap_s)
        return None

    def begin(self) -> Step:
        scheduler, answering = self.scheduler, self.answering
        if self.speculator:
            break_even = self._costs.break_even(len(answering))
            for sequence in answering:
                self.speculator.prepare(sequence, break_even)
        rows = sum(1 + len(sequence.guesses) for sequence in answering)
        step = scheduler.schedule(self._paced_tokens(answering, rows))
        if scheduler.retracted:
            for sequence in scheduler.retracted:
                self._jobs[sequence].queue.put_nowait(RetractedError())
            self.counts["requests_retracted"] += len(scheduler.retracted)
            scheduler.retracted.clear()
        return step

    def end(self, step: Step, outcomes: list[Outcome], started_ns: int, seconds: float) -> None:
        ended_ns, pages_moved, rows, prompt_tokens = time.time_ns(), False, 0, 0
        self.step = None
        self._step_ended.set()
        self._step_ended.clear()
        for work, outcome in zip(step.works, outcomes, strict=True):
            sequence, ids = work.sequence, [token.id for token in outcome.tokens]
            tokens = outcome.tokens[: self.scheduler.finish(work, ids)]
            if work.span.is_prompt:
                prompt_tokens += work.span.rows
            else:
                rows += work.span.rows
                if self.speculator:
                    self.speculator.learn(sequence, ids, outcome.drafts)
                    self.counts.update(
                        guesses_checked=len(work.guesses), guesses_accepted=len(ids) - 1
                    )
            sequence.scores += outcome.scores
            if tokens and sequence.scores:
                tokens[0].prompt.extend(sequence.scores)
                sequence.scores = []
            if job := self._jobs.get(sequence):
                if outcome.error:
                    job.queue.put_nowait(invalid("grammar", outcome.error))
                job.queue.put_nowait(
                    Progress(work, tokens, sequence.finish_reason, started_ns, ended_ns)
                )
            pages_moved |= work.span.is_prompt or sequence.state is State.RELEASED
        self.counts["prompt_tokens_computed"] += prompt_tokens
        if step.works:
            self._costs.record(rows, prompt_tokens, seconds * self.speedup())
        if pages_moved:
            self._admit()

    async def await_turn(self, sequence: Sequence) -> None:
        """Until a received sequence's first step is the one under way, or it has none to come."""
        while self.step and sequence.state is not State.RELEASED:
            if self.scheduler.is_in_step(sequence):
                return
            await self._step_ended.wait()

    def _admit(self) -> None:
        for sequence in self.scheduler.admit():
            self.counts["prompt_tokens_cached"] += sequence.num_cached
            self._jobs[sequence].has_pages.set()
        self.has_work.set()
        self.on_change()

    @asynccontextmanager
    async def admitted(self, sequence: Sequence) -> AsyncIterator[Job]:
        """Waits for pages. Leaving the block, in any way, releases the sequence."""
        self.scheduler.submit(sequence)
        job = self._jobs[sequence] = Job(sequence)
        try:
            self._admit()
            try:
                async with asyncio.timeout(self.queue_timeout_s):
                    await job.has_pages.wait()
            except TimeoutError:
                message = f"no room after {self.queue_timeout_s:g} s in the queue (queue_timeout_s)"
                raise RequestError(Code.OVERLOADED, message) from None
            yield job
        finally:
            del self._jobs[sequence]
            self.scheduler.release(sequence)
            self._admit()

    def resume(self, sequence: Sequence) -> None:
        self.scheduler.resume(sequence)
        self._admit()

    def quarantine(
        self, sequence: Sequence, pool: int, pages: list[int], read: asyncio.Future[Any]
    ) -> None:
        """Ends the sequence, and withholds `pages` until `read` has really ended."""

        def lift(_: object) -> None:
            self.scheduler.allocators[pool].lift_quarantine(pages)
            self._admit()

        self.scheduler.quarantine(sequence, pool, pages)
        read.add_done_callback(lift)
