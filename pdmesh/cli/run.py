"""pdmesh run"""

import asyncio
import json
import logging
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from pdmesh.cli.options import Launcher, Model, Overrides, RecipeFile, Variant
from pdmesh.client.gateway import Json
from pdmesh.config.settings import Settings
from pdmesh.errors import ExitError, StartupError
from pdmesh.launch import launchers
from pdmesh.launch.plan import Plan, expand, for_supervisor, with_defaults, with_profiling
from pdmesh.launch.process import until_signal
from pdmesh.launch.supervisor import ChildExitError, Running, Supervisor
from pdmesh.recipes.load import Changes, checked
from pdmesh.recipes.recipe import Recipe
from pdmesh.telemetry.logs import configure_logs

log = logging.getLogger(__name__)

SHOWN_LOG_LINES = 8
LOOKS_SECRET = r"(?i).*(token|key|secret|password|credential|auth|headers).*"


class InterruptedRunError(ExitError):
    exit_code = 130


def run(
    file: RecipeFile,
    model: Model = None,
    overrides: Overrides = None,
    variant: Variant = None,
    launcher: Launcher = "local",
    output: Annotated[
        Path | None, typer.Option(help="The results folder.", show_default="a new one in results/")
    ] = None,
) -> None:
    """Launch a recipe, run its benchmark and evaluation, record them, and tear it down."""
    from pdmesh.bench import report, results  # Loads numpy, which other commands don't need.

    configure_logs("run", "info")
    recipes = checked(file, Changes(model, overrides or [], variant), os.environ)
    if not all(recipe.benchmark or recipe.evaluation for recipe in recipes):
        raise StartupError(f"{file} has no benchmark or evaluation; `pdmesh up` would serve it")
    root = output or results.default_folder(Path(file).stem)
    if len(recipes) == 1:
        _run(recipes[0], launcher, root)
        return
    folders = [root / f"{at:02}-{results.slug(r.name)}" for at, r in enumerate(recipes, 1)]
    failed = []
    for recipe, folder in zip(recipes, folders, strict=True):
        try:
            _run(recipe, launcher, folder)
        except InterruptedRunError:
            raise
        except ExitError as error:
            log.error("%s: %s", recipe.name, error)
            failed.append(recipe.name)
    if runs := [results.read(folder) for folder in folders if (folder / results.FILE).exists()]:
        (root / "report.html").write_text(report.render(runs, by_item=False), "utf-8")
        print(f"all variants: {root / 'report.html'}")
    if failed:
        raise ExitError(f"{len(failed)} of {len(recipes)} variants failed: {'; '.join(failed)}")


def _run(recipe: Recipe, launcher_name: str, folder: Path) -> None:
    from pdmesh.bench import results

    if recipe.profiling and recipe.profiling.type == "nsys" and not shutil.which("nsys"):
        raise StartupError("nsys isn't installed; install it, or --set profiling.type=torch")
    plan = for_supervisor(expand(with_profiling(recipe, str(folder.resolve() / "profiles"))))
    plan = replace(plan, gateway=with_defaults(plan.gateway, port=0))
    launcher = launchers.choose(launcher_name, plan, recipe.resources, folder / "logs")
    benchmark = recipe.benchmark
    if benchmark and benchmark.vocab_size is None:
        benchmark = benchmark.model_copy(update={"vocab_size": launcher.vocab_size})
    jobs = results.Jobs(benchmark, recipe.evaluation)
    with results.recording(folder, recipe.name) as result:
        result["settings"] = _resolved(launcher.plan)
        done, is_finished = asyncio.Event(), False

        async def on_ready(mesh: Running) -> None:
            nonlocal is_finished
            log.info("%s is ready at %s", recipe.name, mesh.gateway.url)
            await jobs.run(mesh.gateway, result)
            if plan.gateway.admin_api_key or not plan.gateway.api_key:
                result["workers"] = (await mesh.gateway.get("/mesh"))["workers"]
            is_finished = True
            done.set()

        try:
            supervisor = Supervisor(launcher, on_ready, restarts=False)
            asyncio.run(until_signal(supervisor.run(done), done))
        except ChildExitError as error:
            said = (folder / "logs" / f"{error.name}.log").read_text(errors="replace").splitlines()
            raise ExitError("\n  ".join([f"{error}:", *said[-SHOWN_LOG_LINES:]])) from None
        if not is_finished:
            raise InterruptedRunError("it was interrupted")
        _check_profiles(launcher.plan)


def _resolved(plan: Plan) -> Json:
    """Secrets are masked."""

    def dump(settings: Settings, owner: str | None) -> Json:
        variables = plan.environments.get(owner, {}).items()
        shown = {k: "**********" if re.fullmatch(LOOKS_SECRET, k) else v for k, v in variables}
        return {**json.loads(settings.model_dump_json()), "environment": shown}

    workers = {worker.worker_id: dump(worker, worker.worker_id) for worker in plan.workers}
    return {
        "bootstrap": dump(plan.bootstrap, None),
        "gateway": dump(plan.gateway, None),
        **{str(k): v for k, v in workers.items()},
    }


def _check_profiles(plan: Plan) -> None:
    for worker in plan.workers:
        if worker.profile_steps and not list(
            Path(worker.profile_dir).glob(f"{worker.worker_id}.*")
        ):
            raise ExitError(
                f"{worker.worker_id} left no profile in {worker.profile_dir}: the job must last "
                f"through its steps {worker.profile_steps}, and every node must see that folder"
            )
