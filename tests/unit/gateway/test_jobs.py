"""Where the gateway's jobs run, and in what order."""

import asyncio
import os
import threading
from functools import partial

import pytest
from pdmesh.gateway.fair_semaphore import FairSemaphore
from pdmesh.gateway.job_runner import MAX_INLINE_SIZE, JobRunner
from pdmesh.gateway.jobs import report_size
from pdmesh.gateway.limits import SMALL_BODY_BYTES, load_object

from pdmesh.errors import RequestError


async def test_a_job_runs_on_the_loop_on_a_thread_or_in_another_process_by_its_size():
    jobs = JobRunner()
    assert await jobs.run(threading.get_ident, "", MAX_INLINE_SIZE) == threading.get_ident()
    assert await jobs.run(threading.get_ident, "", SMALL_BODY_BYTES) != threading.get_ident()
    assert await jobs.run(os.getpid, "", SMALL_BODY_BYTES) == os.getpid()
    assert await jobs.run(os.getpid, "", SMALL_BODY_BYTES + 1) != os.getpid()
    assert await jobs.run(partial(os.nice, 0), "", SMALL_BODY_BYTES + 1) == 19
    with pytest.raises(RequestError, match="tools: its text is not JSON") as raised:
        await jobs.run(partial(load_object, "{", "tools"), "", SMALL_BODY_BYTES + 1)
    assert raised.value.field == "tools"


async def test_a_job_that_outgrows_the_loop_is_run_again_on_a_thread():
    def job():
        report_size(MAX_INLINE_SIZE + 1)
        return threading.get_ident()

    assert await JobRunner().run(job, "", 1) != threading.get_ident()


class Queue:
    """Jobs that wait at a semaphore whose one slot is taken."""

    def __init__(self):
        self.semaphore = FairSemaphore(0)
        self.served = []

    async def add(self, tenant, size):
        async def wait():
            await self.semaphore.acquire(tenant, size)
            self.served.append((tenant, size))

        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        return task

    async def serve(self, count=1):
        for _ in range(count):
            self.semaphore.release()
            await asyncio.sleep(0)


async def test_tenants_take_turns_and_a_tenants_small_jobs_pass_its_large_ones():
    queue = Queue()
    for tenant, size in [("a", 900)] * 24 + [("b", 900)] * 2:
        await queue.add(tenant, size)
    await queue.serve(2)
    await queue.add("a", 70)
    await queue.serve(25)
    assert queue.served[:5] == [("a", 900), ("b", 900), ("a", 70), ("b", 900), ("a", 900)]


async def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    queue = Queue()
    await queue.add("a", 1000)
    for _ in range(25):
        await queue.add("a", 100)
        await queue.serve()
    assert ("a", 1000) in queue.served
    await queue.serve()


@pytest.mark.parametrize("has_its_turn", [False, True])
async def test_a_cancelled_job_passes_its_turn_on(has_its_turn):
    queue = Queue()
    first = await queue.add("a", 1)
    second = await queue.add("a", 2)
    steps = [first.cancel, queue.semaphore.release]
    for step in reversed(steps) if has_its_turn else steps:
        step()
    await second
    assert queue.served == [("a", 2)]
