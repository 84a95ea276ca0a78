"""Keeps a process whose work a client decides from taking the CPU from model steps."""

import contextlib
import os
import sys

MAX_NICENESS = 19


def run_only_when_idle(pid: int) -> None:
    """Gives the process the lowest CPU priority. Only root could raise it again.

    Niceness alone is not enough on Linux, where the workers of `pdmesh up` are nice themselves.
    """
    with contextlib.suppress(ProcessLookupError):
        os.setpriority(os.PRIO_PROCESS, pid, MAX_NICENESS)
        if sys.platform == "linux":
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
