"""Drives engines: begins their steps, has the ranks run them, and ends them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from pdmesh.engine.engine import Engine
from pdmesh.engine.steps import Outcome, Step

RunSteps = Callable[[list[Step]], Awaitable[list[list[Outcome]]]]
"""Calls must run in the order in which they are made."""


async def run_together(engines: list[Engine], run_steps: RunSteps) -> NoReturn:
    """When one has work they all step, if need be with none. If a step raises, so does this."""
    has_work = asyncio.Event()
    for engine in engines:
        engine.has_work = has_work
    while True:
        steps = [engine.begin() for engine in engines]
        if any(step.works for step in steps):
            await _run_with_sequels(engines, steps, run_steps)
        else:
            has_work.clear()
            with engines[0].while_idle():
                await has_work.wait()


async def _run_with_sequels(engines: list[Engine], steps: list[Step], run_steps: RunSteps) -> None:
    """While the ranks have a sequel to go on with, ending a step and planning cost them nothing."""
    running, tasks = run_steps(steps), []
    try:
        while True:
            for engine, step in zip(engines, steps, strict=True):
                engine.step = step
            started_ns, started = time.time_ns(), time.monotonic()
            if sequels := _queue_sequels(engines, steps):
                tasks = [asyncio.ensure_future(each) for each in (running, run_steps(sequels))]
                running = tasks[0]
            outcomes = await running
            seconds = time.monotonic() - started
            for engine, step, own in zip(engines, steps, outcomes, strict=True):
                engine.end(step, own, started_ns, seconds)
            if not sequels:
                return
            steps, running = sequels, tasks[1]
    finally:
        for task in tasks:
            task.cancel()


def _queue_sequels(engines: list[Engine], steps: list[Step]) -> list[Step]:
    """For all the engines, or for none."""
    sequels = []
    for engine, step in zip(engines, steps, strict=True):
        if not engine.overlaps or (works := engine.scheduler.sequel(step)) is None:
            return []
        sequels.append(works)
    if not any(sequels):
        return []
    return [engine.scheduler.queue(works) for engine, works in zip(engines, sequels, strict=True)]
