"""Ends a process that is stuck, with every thread's stack, so that it can be restarted."""

import asyncio
import faulthandler
from typing import NoReturn

from pdmesh.engine.engine import Engine
from pdmesh.errors import RestartError

CHECKS = 4
SHORTEST_LOOP_TIMEOUT_S = 30.0
"""Loading torch and starting a transport both hold up the event loop."""


async def watch_event_loop(timeout_s: float) -> NoReturn:
    """The timer is a C thread, so it fires even if whatever is stuck holds the GIL."""
    timeout_s = min(max(timeout_s, SHORTEST_LOOP_TIMEOUT_S), 1e6)
    try:
        while True:
            faulthandler.dump_traceback_later(timeout_s * (1 + 1 / CHECKS), exit=True)
            await asyncio.sleep(timeout_s / CHECKS)
    finally:
        faulthandler.cancel_dump_traceback_later()


async def watch_steps(engine: Engine, timeout_s: float) -> NoReturn:
    """It counts checks and not seconds, so that a process that was suspended is not blamed."""
    seen, checks = None, 0
    while checks < CHECKS:
        await asyncio.sleep(timeout_s / CHECKS)
        step = engine.step
        seen, checks = step, checks + 1 if step is not None and step is seen else 0
    faulthandler.dump_traceback()
    raise RestartError(f"a model step has taken over {timeout_s:g} s (watchdog_timeout_s)")
