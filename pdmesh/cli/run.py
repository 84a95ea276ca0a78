"""`pdmesh run` launches a recipe, runs its jobs and records them."""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
from dataclasses import replace
from pathlib import Path

from pydantic import SecretStr

from pdmesh.cli.options import LauncherName, Model, Overrides, RecipeFile, ResultsFolder, Variant
from pdmesh.config.roles import role_of
from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import ExitError, StartupError
from pdmesh.launch import launchers
from pdmesh.launch.plan import (
    LaunchPlan,
    expand,
    for_supervisor,
    with_defaults,
    with_profiling,
    with_values,
)
from pdmesh.launch.restarts import ChildExitError
from pdmesh.launch.supervisor import RunningMesh, Supervisor
from pdmesh.recipes.load import RecipeOptions, load_checked
from pdmesh.recipes.recipe import Recipe
from pdmesh.runtime.output import NO_ROOM, WriteError
from pdmesh.runtime.process import until_signal
from pdmesh.telemetry.logs import configure_logs

log = logging.getLogger(__name__)

PROFILES = "profiles"


class InterruptedRunError(ExitError):
    exit_code = 130


def run(
    file: RecipeFile,
    model: Model = None,
    overrides: Overrides = None,
    variant: Variant = None,
    launcher: LauncherName = "local",
    output: ResultsFolder = None,
) -> None:
    """Launch a recipe, run its benchmark and evaluation, record them, and tear it down."""
    from pdmesh.bench import results  # This loads numpy, which other commands don't need.

    configure_logs("run", "info")
    recipes = load_checked(file, RecipeOptions(model, overrides or [], variant), os.environ)
    if not all(recipe.benchmark or recipe.evaluation for recipe in recipes):
        raise StartupError(f"{file} has no benchmark or evaluation; `pdmesh up` would serve it")
    root = output or results.default_folder(Path(file).stem)
    if len(recipes) == 1:
        _run_recipe(recipes[0], launcher, root)
    else:
        _run_variants(recipes, launcher, root)


def _run_variants(recipes: list[Recipe], launcher_name: str, root: Path) -> None:
    """A variant that fails doesn't stop the others, unless it couldn't write its output.

    One report compares them all. Until that report exists, a rerun keeps the variants that passed.
    """
    from pdmesh.bench import results, sweep

    summary = root / results.REPORT
    seed = sweep.new_seed()
    runs = []
    failed = []
    for number, recipe in enumerate(recipes, 1):
        folder = results.variant_folder(root, number, recipe.name)
        try:
            if not summary.exists() and results.has_passed(folder):
                log.warning("%s: keeping the earlier run's result in %s", recipe.name, folder)
                seed = (
                    results.read(folder).get("benchmark", {}).get("settings", {}).get("seed", seed)
                )
            else:
                _run_recipe(_seeded(recipe, seed), launcher_name, folder)
        except InterruptedRunError:
            raise
        except WriteError:
            with contextlib.suppress(OSError):
                summary.unlink()
            raise
        except ExitError as error:
            log.error("%s: %s", recipe.name, error)
            failed.append(recipe.name)
        with contextlib.suppress(StartupError):  # A variant that was refused has no result.
            runs.append(results.read(folder))
    if runs:
        results.summarise(root, runs)
    if failed:
        raise ExitError(f"{len(failed)} of {len(recipes)} variants failed: {'; '.join(failed)}")


def _seeded(recipe: Recipe, seed: int) -> Recipe:
    """Variants get the same arrivals and lengths, or else chance would decide their ranking."""
    if recipe.benchmark is None or recipe.benchmark.seed is not None:
        return recipe
    return replace(recipe, benchmark=recipe.benchmark.model_copy(update={"seed": seed}))


def _launcher(recipe: Recipe, name: str, folder: Path) -> launchers.Launcher:
    if recipe.profiling and recipe.profiling.type == "nsys" and not shutil.which("nsys"):
        raise StartupError("nsys isn't installed; install it, or --set profiling.type=torch")
    plan = for_supervisor(expand(with_profiling(recipe, str(folder.resolve() / PROFILES))))
    gateway = with_defaults(plan.gateway, port=0)
    if gateway.api_key and not gateway.admin_api_key:  # `/mesh` would be closed to the run itself.
        gateway = with_values(gateway, admin_api_key=SecretStr(secrets.token_hex()))
    plan = replace(plan, gateway=gateway)
    return launchers.choose(name, plan, recipe.resources, folder / "logs")


def _run_recipe(recipe: Recipe, launcher_name: str, folder: Path) -> None:
    from pdmesh.bench import results
    from pdmesh.bench.launch_record import LaunchRecord

    launcher = _launcher(recipe, launcher_name, folder)
    plan = launcher.plan
    benchmark = recipe.benchmark
    if benchmark and benchmark.vocab_size is None:
        vocab_size = launcher.vocab_sizes[recipe.measured_model]
        benchmark = benchmark.model_copy(update={"vocab_size": vocab_size})
    jobs = results.Jobs(benchmark, recipe.evaluation)
    workers = plan.workers_of(recipe.measured_model)
    if benchmark and benchmark.trace and (context_length := _longest_context(workers)):
        jobs.check_fit(context_length)
    record = LaunchRecord(plan)
    with results.recording(folder, recipe.name) as result:
        result["settings"] = record.as_json()
        stop = asyncio.Event()
        is_finished = False

        async def on_ready(mesh: RunningMesh) -> None:
            nonlocal is_finished
            log.info("%s is ready at %s", recipe.name, mesh.gateway.url)
            record.add_running(mesh, (await mesh.gateway.get("/mesh"))["workers"])
            result["settings"] = record.as_json()
            await jobs.run(mesh.gateway, await mesh.gateway.find_model(jobs.model_name), result)
            is_finished = True
            stop.set()

        try:
            supervisor = Supervisor(launcher, on_ready, restarts=False)
            asyncio.run(until_signal(supervisor.run(stop), stop))
        except ChildExitError as error:
            raise error.with_log(folder / "logs", record.mask.text) from None
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise WriteError(f"can't write {error.filename or folder}: {error.strerror}") from None
        finally:
            half_profiles = _remove_half_profiles(folder)
        if not is_finished:
            raise InterruptedRunError("it was interrupted")
        if half_profiles:
            raise WriteError(f"can't write {half_profiles[0]} whole; is its disk full?")
        _check_profiles(plan)


def _longest_context(workers: list[WorkerSettings]) -> int | None:
    """Returns a bound that is known before the launch. Memory may make the real context shorter."""
    from pdmesh.checkpoint.files import locate
    from pdmesh.checkpoint.limits import read_limits

    model = workers[0].model
    folder = locate(model, weights=False, revision=workers[0].model_revision)
    lengths = [
        worker.context_length or read_limits(folder, model, worker.model_overrides).context_length
        for worker in workers
        if role_of(worker) == "decode"
    ]
    return max(filter(None, lengths)) if all(lengths) else None


def _remove_half_profiles(folder: Path) -> list[Path]:
    """torch raises no error on a full disk, and leaves its temporary file. Returns the profiles."""
    partials = sorted((folder / PROFILES).glob("*.json.tmp"))
    for partial in partials:
        partial.unlink()
    return [partial.with_suffix("") for partial in partials]


def _check_profiles(plan: LaunchPlan) -> None:
    for worker in plan.workers:
        profiles = Path(worker.profile_dir).glob(f"{worker.worker_id}.*")
        if worker.is_profiled and not any(profiles):
            raise ExitError(
                f"{worker.worker_id} left no profile in {worker.profile_dir}: the job must last "
                f"through its steps {worker.profile_steps}, and every node must see that folder"
            )
