"""Ends a worker whose event loop, model step or rank is stuck, so that it can be restarted."""

import asyncio
import contextlib
import faulthandler
from collections.abc import Callable
from typing import NoReturn

import psutil

from pdmesh.errors import RestartError

CHECKS_PER_TIMEOUT = 4
SHORTEST_LOOP_TIMEOUT_S = 30.0
"""Loading torch and starting a transport both hold up the event loop."""
LONGEST_LOOP_TIMEOUT_S = 1e6
"""faulthandler's timer overflows on very large values."""
RANK_CHECK_INTERVAL_S = 1.0
FROZEN_AFTER_CHECKS = 3
STOPPED_STATES = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


async def watch_event_loop(timeout_s: float) -> NoReturn:
    """The timer is a C thread, so it fires even if whatever is stuck holds the GIL."""
    timeout_s = min(max(timeout_s, SHORTEST_LOOP_TIMEOUT_S), LONGEST_LOOP_TIMEOUT_S)
    try:
        while True:
            faulthandler.dump_traceback_later(timeout_s * (1 + 1 / CHECKS_PER_TIMEOUT), exit=True)
            await asyncio.sleep(timeout_s / CHECKS_PER_TIMEOUT)
    finally:
        faulthandler.cancel_dump_traceback_later()


async def watch_steps(current_step: Callable[[], object | None], timeout_s: float) -> NoReturn:
    """Raises RestartError once the same model step has been under way for `timeout_s`.

    It counts checks and not seconds, so that a process that was suspended is not blamed.
    """
    last_seen = None
    num_checks = 0
    while num_checks < CHECKS_PER_TIMEOUT:
        await asyncio.sleep(timeout_s / CHECKS_PER_TIMEOUT)
        step = current_step()
        is_same_step = step is not None and step is last_seen
        num_checks = num_checks + 1 if is_same_step else 0
        last_seen = step
    faulthandler.dump_traceback()
    raise RestartError(f"a model step has taken over {timeout_s:g} s (watchdog_timeout_s)")


async def watch_process(name: str, pid: int) -> None:
    """Kills the process and raises RestartError if it stays stopped. Returns if it has ended.

    The kernel is asked, and not the process, which a long step or a busy machine could keep from
    answering. Checks are counted, so a worker that was suspended with its ranks blames none.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        last_cpu_times = None
        num_checks = 0
        while num_checks < FROZEN_AFTER_CHECKS:
            await asyncio.sleep(RANK_CHECK_INTERVAL_S)
            if process.status() not in STOPPED_STATES:
                num_checks = 0
                continue
            # A profiler stops a process again and again, but lets it run in between.
            cpu_times = process.cpu_times()
            num_checks = num_checks + 1 if cpu_times == last_cpu_times else 1
            last_cpu_times = cpu_times
        process.kill()
        raise RestartError(
            f"{name} is frozen (a signal or a debugger has stopped process {pid}), "
            "so the whole worker stops"
        )
