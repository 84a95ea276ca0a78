"""The loop that schedules, runs and finishes steps.

The scheduler is touched only from the event loop, and steps run elsewhere.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pdmesh.engine.scheduler import Scheduler
from pdmesh.engine.sequence import Sequence, State, Work
from pdmesh.errors import Code, RequestError
from pdmesh.kv.allocator import PageTable
from pdmesh.v1.sampling_pb2 import FinishReason, Token


@dataclass(frozen=True)
class Progress:
    """What one step did for one sequence."""

    work: Work
    token: Token | None
    finish_reason: FinishReason.ValueType
    started_ns: int
    ended_ns: int


class Job:
    """A sequence in the engine. Its queue is bounded by its chunks and its token limit."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.has_pages = asyncio.Event()
        self.progress: asyncio.Queue[Progress] = asyncio.Queue()


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        run_step: Callable[[list[Work]], Awaitable[list[Token | None]]],
        queue_timeout_s: float,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.scheduler = scheduler
        self.prompt_tokens_computed = 0
        self._run_step = run_step
        self._queue_timeout_s = queue_timeout_s
        self._on_change = on_change
        self._jobs: dict[Sequence, Job] = {}
        self._has_work = asyncio.Event()

    @property
    def num_requests(self) -> int:
        return len(self.scheduler.waiting) + len(self.scheduler.admitted)

    async def run(self) -> None:
        """Runs until cancelled. If a step raises, so does this, and the worker exits."""
        while True:
            step = self.scheduler.schedule()
            if not step:
                self._has_work.clear()
                await self._has_work.wait()
                continue
            started_ns = time.time_ns()
            tokens = await self._run_step(step)
            self._finish(step, tokens, started_ns)

    def _finish(self, step: list[Work], tokens: list[Token | None], started_ns: int) -> None:
        ended_ns = time.time_ns()
        pages_or_prompts_moved = False
        for work, token in zip(step, tokens, strict=True):
            self.scheduler.finish(work, None if token is None else token.id)
            if work.is_prompt:
                self.prompt_tokens_computed += work.end - work.start
            if job := self._jobs.get(work.sequence):
                reason = work.sequence.finish_reason
                job.progress.put_nowait(Progress(work, token, reason, started_ns, ended_ns))
            pages_or_prompts_moved |= work.is_prompt or work.sequence.state is State.RELEASED
        if pages_or_prompts_moved:
            self._admit()

    def _admit(self) -> None:
        for sequence in self.scheduler.admit():
            self._jobs[sequence].has_pages.set()
        self._has_work.set()
        self._on_change()

    @asynccontextmanager
    async def admitted(self, sequence: Sequence) -> AsyncIterator[Job]:
        """Waits for pages. Leaving the block, in any way, releases the sequence."""
        self.scheduler.submit(sequence)
        job = self._jobs[sequence] = Job(sequence)
        try:
            self._admit()
            try:
                async with asyncio.timeout(self._queue_timeout_s):
                    await job.has_pages.wait()
            except TimeoutError:
                message = (
                    f"no room after {self._queue_timeout_s:g} s in the queue (queue_timeout_s)"
                )
                raise RequestError(Code.OVERLOADED, message) from None
            yield job
        finally:
            del self._jobs[sequence]
            self.scheduler.release(sequence)
            self._admit()

    def resume(self, sequence: Sequence) -> None:
        self.scheduler.resume(sequence)
        self._admit()

    def quarantine(self, sequence: Sequence, pages: PageTable, read: asyncio.Future[Any]) -> None:
        """Ends the sequence, and withholds `pages` until `read` has really ended."""

        def lift(_: object) -> None:
            self.scheduler.lift_quarantine(pages)
            self._admit()

        self.scheduler.quarantine(sequence, pages)
        read.add_done_callback(lift)
