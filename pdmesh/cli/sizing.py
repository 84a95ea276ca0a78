"""`pdmesh calibrate` measures a recipe's costs, and `simulate` and `plan` predict from them."""

import asyncio
import logging
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pdmesh.cli.options import Model, Overrides, RecipeFile, ResultsFolder, Variant
from pdmesh.cli.run import InterruptedRunError
from pdmesh.client.gateway import Json
from pdmesh.errors import ExitError, StartupError
from pdmesh.launch.plan import with_values
from pdmesh.recipes.load import RecipeOptions, load_checked, load_single
from pdmesh.runtime.output import show
from pdmesh.runtime.process import until_signal
from pdmesh.tasks import until
from pdmesh.telemetry.logs import configure_logs

if TYPE_CHECKING:
    from pdmesh.simulator.prediction import Prediction

log = logging.getLogger(__name__)

MAX_PLANNED_WORKERS = 4096

CostsFile = Annotated[
    Path, typer.Option(metavar="FILE", help="Read the costs that `pdmesh calibrate` wrote here.")
]


def calibrate(
    file: RecipeFile,
    output: Annotated[Path, typer.Option(metavar="FILE", help="Write the costs to this file.")],
    model: Model = None,
    overrides: Overrides = None,
    variant: Variant = None,
    seconds: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            help="Repeat the timed steps for this long. Each runs at least once.",
        ),
    ] = 90,
) -> None:
    """Measure what a recipe's steps and transfers cost on this machine."""
    from pdmesh.simulator.calibration import calibrate  # This loads torch.
    from pdmesh.simulator.costs import write_costs

    configure_logs("calibrate", "info")
    recipes = load_checked(file, RecipeOptions(model, overrides or [], variant), os.environ)
    _check_writable(output)

    stop = asyncio.Event()
    measured = []

    async def measure() -> None:
        measured.append(await calibrate.calibrate(recipes, seconds))
        stop.set()

    asyncio.run(until_signal(until(stop.wait(), measure()), stop))
    if not measured:
        raise InterruptedRunError("it was interrupted")
    write_costs(output, measured[0])
    show(f"costs: {output}")


def _check_writable(output: Path) -> None:
    """Finds a path that can't be written before any time is spent on measuring."""
    if output.is_dir():
        raise StartupError(f"{output} is a folder, and --output must name a file")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise StartupError(f"can't write {output}: {error.strerror}; see --output") from None


def simulate(
    file: RecipeFile,
    costs: CostsFile,
    model: Model = None,
    overrides: Overrides = None,
    variant: Variant = None,
    output: ResultsFolder = None,
) -> None:
    """Predict the results of `run` from calibrated costs, without launching anything."""
    from pdmesh.bench import describe, results  # These load numpy, which other commands don't need.
    from pdmesh.simulator.costs import read_costs
    from pdmesh.simulator.prediction import Prediction
    from pdmesh.simulator.variants import record_variants

    configure_logs("simulate", "info")
    recipes = load_checked(file, RecipeOptions(model, overrides or [], variant), os.environ)
    measured = read_costs(costs)
    predictions = [Prediction(recipe, measured) for recipe in recipes]
    _state_assumptions(predictions)
    root = output or results.default_folder(f"{Path(file).stem}-simulated")
    if len(predictions) == 1:
        predictions[0].record(root)
        return
    runs = record_variants(predictions, root, lambda run: show(describe.run(run)))
    if failed := [run["name"] for run in runs if run["status"] != "passed"]:
        raise ExitError(f"{len(failed)} of {len(runs)} variants failed: {'; '.join(failed)}")


def plan(
    file: RecipeFile,
    costs: CostsFile,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=2,
            max=MAX_PLANNED_WORKERS,
            help="Split this many workers.",
            show_default="as many as the recipe has",
        ),
    ] = None,
    model: Model = None,
    overrides: Overrides = None,
    variant: Variant = None,
    output: ResultsFolder = None,
) -> None:
    """Simulate every split of the workers into prefill and decode, and rank them by goodput."""
    from pdmesh.bench import results
    from pdmesh.simulator.costs import read_costs
    from pdmesh.simulator.coverage import check_refusals
    from pdmesh.simulator.prediction import Prediction, check_has_benchmark
    from pdmesh.simulator.splits import all_splits
    from pdmesh.simulator.variants import record_variants
    from pdmesh.simulator.verdict import verdict

    configure_logs("plan", "info")
    recipe = load_single(file, RecipeOptions(model, overrides or [], variant), os.environ)
    check_refusals(recipe)
    check_has_benchmark(recipe)
    num_workers = workers or sum(group.count for group in recipe.groups)
    if num_workers < 2:
        raise StartupError(f"{file} has one worker, which can't be split; give --workers")
    if recipe.gateway.role_balancing == "auto":
        log.warning("each split stays fixed here; `pdmesh simulate` shows what role_balancing does")
        recipe = replace(recipe, gateway=with_values(recipe.gateway, role_balancing="off"))
    measured = read_costs(costs)
    predictions = [Prediction(split, measured) for split in all_splits(recipe, num_workers)]
    _state_assumptions(predictions)
    root = output or results.default_folder(f"{Path(file).stem}-plan")
    aggregated, *splits = record_variants(predictions, root, _log_split)
    show(f"\n{verdict(aggregated, splits)}")


def _log_split(run: Json) -> None:
    log.info("simulated %s%s", run["name"], f": {run['error']}" if "error" in run else "")


def _state_assumptions(predictions: list["Prediction"]) -> None:
    deployments = [prediction.deployment for prediction in predictions]
    for caveat in dict.fromkeys(caveat for each in deployments for caveat in each.caveats):
        log.warning("%s", caveat)
