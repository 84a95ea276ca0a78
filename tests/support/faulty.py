"""Runs a real worker whose faults are switched by files in the folder $FAULTS.

slow     each model step takes 50 ms longer
busy     the next step holds the GIL for 3 s, or as many as the file says, and removes it
stuck    model steps wait: all, or those that go past as many tokens as the file says
poison   a step that meets token 299 kills the process
down     every read fails
hold     a read waits to start, and then lands late; `holding` appears meanwhile
fail     the next read fails, and removes the file
spoil    what a read delivers is shifted by a few elements
"""

import ctypes
import os
import runpy
import sys
import time

from faulty_reads import FAULTS

from pdmesh.engine.runner.model_runner import ModelRunner

real_run = ModelRunner.run


def is_stuck(step):
    try:
        limit = (FAULTS / "stuck").read_text()
    except FileNotFoundError:
        return False
    return not limit or any(entry.span.end > int(limit) for entry in step.sequences)


def run(self, step):
    if (FAULTS / "slow").exists():
        time.sleep(0.05)
    if (FAULTS / "busy").exists():
        seconds = int((FAULTS / "busy").read_text() or 3)
        (FAULTS / "busy").unlink()
        ctypes.PyDLL(None).sleep(seconds)
    while is_stuck(step):
        time.sleep(0.05)
    if (FAULTS / "poison").exists() and any(299 in entry.token_ids for entry in step.sequences):
        os._exit(1)
    return real_run(self, step)


ModelRunner.run = run
runpy.run_module(f"pdmesh.services.{sys.argv.pop(1)}", run_name="__main__")
