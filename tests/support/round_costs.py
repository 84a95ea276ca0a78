"""Costs in round numbers, from which a simulation's times can be worked out by hand."""

import yaml

from pdmesh.config.settings import DecodeSettings
from pdmesh.engine.sizing.memory import DeviceMemory
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.recipes.load import RecipeOptions, load_single
from pdmesh.runtime.cores import Machine
from pdmesh.simulator.costs import (
    Contention,
    Costs,
    Line,
    LoadedWorker,
    RequestCosts,
    ServingCosts,
    WorkerCosts,
)
from pdmesh.simulator.coverage import measured_settings
from pdmesh.simulator.deployment import Deployment
from pdmesh.simulator.step_model import StepModel

STEP_S = 0.01
ROW_S = 0.001
TOKEN_BYTES = 1024
FREE = Line(fixed_s=0, each_s=0)
NO_CPU = ServingCosts(request_s=0, step=FREE)


def steps(factor=1.0):
    """A step takes STEP_S, and ROW_S for each of its rows."""
    rows_s = [factor * (STEP_S + rows * ROW_S) for rows in (1, 256)]
    return StepModel((1, 256), tuple(rows_s), 0, 0, 0)


def step_s(rows):
    return STEP_S + rows * ROW_S


def round_costs(*, beside_decode=1.0, model=None, groups=None, **request_costs):
    """The machine has two cores. Borrowing the second halves a step."""
    groups = groups or (CacheGroup(2, 1, 64, 64),)
    loaded = LoadedWorker(
        kernels="native-avx2",
        is_on_cpu=True,
        vocab_size=300,
        context_length=4096,
        geometries=(Geometry(16, Layout.NHD, KvDtype.FLOAT32, groups),),
        weight_bytes=1 << 20,
        memory=DeviceMemory(8 << 30, 8 << 30, 2, is_host=True),
    )
    settings = DecodeSettings(num_threads=1, **({"model": str(model)} if model else {}))
    worker = WorkerCosts(
        settings=measured_settings(settings),
        loaded=loaded,
        alone=steps(),
        borrowing=steps(0.5),
        contention=Contention(
            num_neighbours=1, beside_decode=steps(beside_decode), beside_prompts=steps()
        ),
    )
    free = {"latency": FREE, "handoff_s": 0, "read": FREE, "prefill_request_s": 0}
    requests = RequestCosts(**free | {"front_end": NO_CPU, "decode": NO_CPU} | request_costs)
    return Costs(machine=Machine(((0,), (1,))), workers=(worker,), requests=requests)


def write_recipe(folder, prefill=1, decode=1, **sections):
    file = folder / "recipe.yaml"
    groups = {"decode": {"count": decode}} | ({"prefill": {"count": prefill}} if prefill else {})
    file.write_text(yaml.safe_dump({"version": 1, **groups, **sections}))
    return file


def deploy(folder, *overrides, prefill=1, decode=1, costs=None, **sections):
    file = write_recipe(folder, prefill, decode, **sections)
    recipe = load_single(str(file), RecipeOptions(overrides=overrides), {})
    return Deployment.of(recipe, costs or round_costs())
