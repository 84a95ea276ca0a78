"""Measures all the costs that simulating a recipe takes."""

import logging
import statistics
from collections.abc import Sequence

import psutil

from pdmesh.recipes.recipe import Recipe
from pdmesh.runtime.cores import Machine, this_machine
from pdmesh.simulator.calibration.requests import measure_requests
from pdmesh.simulator.calibration.steps import measure_workers
from pdmesh.simulator.costs import Costs
from pdmesh.simulator.deployment import Placement

log = logging.getLogger(__name__)

QUIET_CHECK_S = 0.5
BUSY_PERCENT = 15


async def calibrate(variants: Sequence[Recipe], steps_budget_s: float) -> Costs:
    """The mesh comes first, since launching it checks the model and downloads it."""
    machine = this_machine()
    placements = [Placement.of(recipe, machine) for recipe in variants]
    _warn_if_busy(machine)
    requests = await measure_requests(variants[0])
    workers = await measure_workers(placements, steps_budget_s)
    return Costs(machine=machine, workers=tuple(workers), requests=requests)


def _warn_if_busy(machine: Machine) -> None:
    percents = psutil.cpu_percent(QUIET_CHECK_S, percpu=True)
    own = [percents[cpu] for core in machine.cores for cpu in core if cpu < len(percents)]
    if own and (percent := statistics.mean(own)) > BUSY_PERCENT:
        log.warning("other programs use %.0f%% of the CPUs, and will inflate the costs", percent)
