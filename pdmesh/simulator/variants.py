"""Simulates several recipes at once, each in a process of its own, and compares them."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from pdmesh.bench import results
from pdmesh.client.gateway import Json
from pdmesh.errors import ExitError, StartupError
from pdmesh.runtime.cores import this_machine
from pdmesh.runtime.output import STDOUT, WriteError
from pdmesh.runtime.signals import die_on_sigint, die_with_parent, sigint_blocked
from pdmesh.simulator.prediction import Prediction


def record_variants(
    predictions: Sequence[Prediction], root: Path, on_result: Callable[[Json], None]
) -> list[Json]:
    """Returns the results, in order. A variant whose requests fail doesn't stop the others."""
    if (root / results.REPORT).exists():
        raise StartupError(f"{root} already holds a result; choose another --output")
    folders = [
        results.variant_folder(root, number, prediction.name)
        for number, prediction in enumerate(predictions, 1)
    ]
    num_processes = min(len(predictions), this_machine().num_threads)
    pool = ProcessPoolExecutor(num_processes, multiprocessing.get_context("spawn"), _become_helper)
    runs = []
    try:
        with sigint_blocked():
            recorded = pool.map(_record, predictions, folders)
        for run in recorded:
            on_result(run)
            runs.append(run)
    except BrokenProcessPool:
        raise ExitError("a simulation's process was killed; is memory short?") from None
    finally:
        pool.shutdown(cancel_futures=True)
    results.summarise(root, runs)
    return runs


def _become_helper() -> None:
    """Only the parent prints, so that the lines of several results don't mix."""
    die_with_parent()
    die_on_sigint()
    os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)


def _record(prediction: Prediction, folder: Path) -> Json:
    try:
        prediction.record(folder)
    except (StartupError, WriteError):
        raise
    except ExitError:
        pass  # The result has the error.
    return results.read(folder)
