"""Measures all the costs that simulating a recipe takes."""

from collections.abc import Sequence

from pdmesh.recipes.recipe import Recipe
from pdmesh.runtime.cores import this_machine
from pdmesh.simulator.calibration.requests import measure_requests
from pdmesh.simulator.calibration.steps import measure_workers
from pdmesh.simulator.costs import Costs
from pdmesh.simulator.deployment import Placement


async def calibrate(variants: Sequence[Recipe], steps_budget_s: float) -> Costs:
    """The mesh comes first, since launching it checks the model and downloads it."""
    machine = this_machine()
    placements = [Placement.of(recipe, machine) for recipe in variants]
    requests = await measure_requests(variants[0])
    workers = await measure_workers(placements, steps_budget_s)
    return Costs(machine=machine, workers=tuple(workers), requests=requests)
