"""A process of the lowest priority that runs the gateway's large jobs, one at a time.

A thread would not do. Parsers and templates hold the GIL, and a thread of low priority that loses
its core while it holds the GIL stops the event loop.
"""

import contextlib
import gc
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from typing import NoReturn, cast

from pdmesh.errors import Code
from pdmesh.priority import run_only_when_idle

from .jobs import Job, Refusal, Result, attempt

log = logging.getLogger(__name__)

MAX_IDLE_S = 10.0
"""The process ends when it has had no job for this long, which gives all its memory back."""
MAX_JOB_CPU_S = 30.0
"""The limits on a request keep jobs far below this. It ends a chat template that never would."""


class BackgroundProcess:
    """It is started whenever a job finds it missing. One thread at a time may use it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job[Result]) -> Result | Refusal:
        """Blocks until the job has ended. The GIL is free while large byte strings are moved."""
        if self._process and self._process.returncode is not None:
            self._close()
        process = self._process = self._process or _start()
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(job, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return cast(Result | Refusal, pickle.load(process.stdout))
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            self._close()
        if process.returncode == 0:  # It had been idle, and ended just as the job came.
            return self.run(job)
        log.error("a request failed: its background process exited with %d", process.returncode)
        return Refusal(Code.INTERNAL, "the gateway failed; its log has the cause", None)

    def _close(self) -> None:
        assert self._process
        with contextlib.suppress(BrokenPipeError), self._process:  # This closes the pipes.
            self._process.wait()
        self._process = None


def _start() -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,  # Ctrl-C is for the gateway, whose exit closes the pipes.
    )
    run_only_when_idle(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()
    return process


def _serve() -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    gc.disable()  # Collecting while a large body is parsed would take most of the time.
    jobs = sys.stdin.buffer
    outcomes = sys.stdout.buffer
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # The gateway has exited.
        while any(select.select([jobs], [], [], MAX_IDLE_S)):
            signal.setitimer(signal.ITIMER_PROF, MAX_JOB_CPU_S)
            pickle.dump(attempt(pickle.load(jobs)), outcomes, pickle.HIGHEST_PROTOCOL)
            outcomes.flush()
            gc.collect(0)
    os._exit(0)


if __name__ == "__main__":
    _serve()
