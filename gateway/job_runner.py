"""Runs each job where it delays nobody else: on the event loop, a thread or another process."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .background import BackgroundProcess
from .fair_semaphore import FairSemaphore
from .jobs import Job, Outgrown, Refusal, Result, attempt
from .limits import SMALL_BODY_BYTES

MAX_INLINE_SIZE = 2 << 10
"""A usual job of this size takes little longer than passing it to a thread would."""
CPUS_PER_THREAD = 4
MAX_THREADS = 4


class _FairThreadPool:
    def __init__(self, num_threads: int) -> None:
        self._executor = ThreadPoolExecutor(num_threads)
        self._semaphore = FairSemaphore(num_threads)

    async def run(self, call: Callable[[], Result], tenant: str, size: int) -> Result:
        await self._semaphore.acquire(tenant, size)
        running = asyncio.get_running_loop().run_in_executor(self._executor, call)
        # A call that has begun can't be cancelled, so it keeps its turn until it ends.
        running.add_done_callback(lambda _: self._semaphore.release())
        return await asyncio.shield(running)


class JobRunner:
    """Small and large jobs have separate queues, so that no small job waits for a large one."""

    def __init__(self) -> None:
        num_threads = min(MAX_THREADS, max(1, (os.cpu_count() or 1) // CPUS_PER_THREAD))
        self._small_jobs = _FairThreadPool(num_threads)
        self._large_jobs = _FairThreadPool(num_threads)
        self._free_processes = [BackgroundProcess() for _ in range(num_threads)]
        """This is a stack, so that the process that is likeliest to be running is used first."""

    async def run(self, job: Job[Result], tenant: str, size: int) -> Result:
        outcome: Result | Refusal | Outgrown
        if size <= MAX_INLINE_SIZE:
            outcome = attempt(job, MAX_INLINE_SIZE)
        elif size <= SMALL_BODY_BYTES:
            call = partial(attempt, job, SMALL_BODY_BYTES)
            outcome = await self._small_jobs.run(call, tenant, size)
        else:
            outcome = await self._large_jobs.run(partial(self._in_background, job), tenant, size)
        if isinstance(outcome, Outgrown):
            return await self.run(job, tenant, outcome.size)
        if isinstance(outcome, Refusal):
            raise outcome.to_error()
        return outcome

    def _in_background(self, job: Job[Result]) -> Result | Refusal:
        process = self._free_processes.pop()
        try:
            return process.run(job)
        finally:
            self._free_processes.append(process)
