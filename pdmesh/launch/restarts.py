"""Decides whether a process that has ended is started again, and after what pause."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path

from pdmesh.errors import ExitError, RefusedError, StartupError
from pdmesh.launch.child import Child
from pdmesh.runtime.backoff import Backoff

log = logging.getLogger(__name__)

FINAL_EXIT_CODES = (StartupError.exit_code, RefusedError.exit_code)
SHOWN_LOG_LINES = 8
FIRST_RESTART_S = 1.0
LONGEST_RESTART_S = 30.0
STABLE_AFTER_S = 2 * LONGEST_RESTART_S
"""A process that ran for this long before it died is restarted after the shortest pause again."""


class ChildExitError(ExitError):
    """A process that the mesh needs has ended. That process has logged its own reason."""

    def __init__(self, child: Child, code: int) -> None:
        super().__init__(f"{child.name} {_describe_exit(code)}")
        self.name = child.name
        self.exit_code = code if code > 0 else 1

    def with_log(self, log_folder: Path, masked: Callable[[str], str]) -> ExitError:
        """Returns an error that also has the end of the process's log, without its secrets."""
        logged = masked((log_folder / f"{self.name}.log").read_text(errors="replace"))
        return ExitError("\n  ".join([f"{self}:", *logged.splitlines()[-SHOWN_LOG_LINES:]]))


def _describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"


async def keep_alive(
    child: Child, may_restart: Callable[[], bool], before_restart: Callable[[], None] = lambda: None
) -> None:
    """Returns once a worker has left for good. Raises ChildExitError if the mesh must end."""
    backoff = Backoff(FIRST_RESTART_S, LONGEST_RESTART_S)
    is_worker = child.role in ("prefill", "decode")
    while True:
        started = time.monotonic()
        code = await child.wait()
        if not may_restart() or (code in FINAL_EXIT_CODES and not is_worker):
            raise ChildExitError(child, code)
        if code == 0 and is_worker:
            log.info("%s was told to stop, and won't be restarted", child.name)
            return
        if code in FINAL_EXIT_CODES:
            log.warning("%s %s, and won't be restarted", child.name, _describe_exit(code))
            return
        if code == 0 or time.monotonic() - started > STABLE_AFTER_S:
            backoff.reset()
        pause_s = backoff.next_pause_s()
        log.warning("%s %s; restarting it in %g s", child.name, _describe_exit(code), pause_s)
        await asyncio.sleep(pause_s)
        try:
            before_restart()
            await child.start()
        except StartupError as error:  # A worker's engine_python has gone since it started.
            log.warning("%s won't be restarted: %s", child.name, error)
            return
