"""The step loop: schedule a step, have the ranks run it, and record its output."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from pdmesh.engine.core import EngineCore
from pdmesh.engine.scheduler.steps import SchedulerOutput, SequenceOutput

RunSteps = Callable[[list[SchedulerOutput]], Awaitable[list[list[SequenceOutput]]]]
"""Runs one step for each core. Calls must run in the order in which they are made."""
Clock = Callable[[], float]
"""It times the steps. uvloop's own clock counts only whole milliseconds."""


async def run_step_loop(
    cores: list[EngineCore], run_steps: RunSteps, clock: Clock = time.monotonic
) -> NoReturn:
    """Several cores are replicas that share their experts, and so take every step together.

    When one has work they all step, the others with an empty batch. A step's error is raised.
    """
    has_work = asyncio.Event()
    for core in cores:
        core.has_work = has_work
    while True:
        for core in cores:
            await core.masks.wait_for_quick()
        steps = [core.begin_step() for core in cores]
        if any(step.scheduled_sequences for step in steps):
            await _run_overlapping(cores, steps, run_steps, clock)
        else:
            has_work.clear()
            with cores[0].while_idle():
                await has_work.wait()


async def _run_overlapping(
    cores: list[EngineCore], steps: list[SchedulerOutput], run_steps: RunSteps, clock: Clock
) -> None:
    """Runs the steps, and then any that overlap scheduling can queue behind them.

    While the ranks have a queued step to go on with, they never wait for the scheduler.
    """
    running = run_steps(steps)
    in_flight = []
    try:
        while True:
            for core, step in zip(cores, steps, strict=True):
                core.current_step = step
            started_ns = time.time_ns()
            started = clock()
            next_steps = _schedule_overlapped(cores, steps)
            if next_steps:
                running = asyncio.ensure_future(running)
                queued = asyncio.ensure_future(run_steps(next_steps))
                in_flight = [running, queued]
            outputs = await running
            duration_s = clock() - started
            for core, step, own_outputs in zip(cores, steps, outputs, strict=True):
                core.end_step(step, own_outputs, started_ns, duration_s)
            if not next_steps:
                return
            steps = next_steps
            running = queued
    finally:
        for task in in_flight:
            task.cancel()


def _schedule_overlapped(
    cores: list[EngineCore], steps: list[SchedulerOutput]
) -> list[SchedulerOutput]:
    """Returns the step that follows each of these, or nothing if any core can't tell yet."""
    batches = []
    for core, step in zip(cores, steps, strict=True):
        batch = core.scheduler.schedule_overlapped(step) if core.overlap_scheduling else None
        if batch is None:
            return []
        batches.append(batch)
    if not any(batches):
        return []
    return [
        core.scheduler.queue_overlapped(batch) for core, batch in zip(cores, batches, strict=True)
    ]
