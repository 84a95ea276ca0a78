"""pdmesh bench sweep, pdmesh eval and pdmesh compare

The first two take a flag for each key of the recipe section that they run.
"""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer

from pdmesh.client.gateway import DEFAULT_URL, Gateway
from pdmesh.config.settings import Text, variable
from pdmesh.config.sources import from_flags
from pdmesh.config.values import Secret, split_keys
from pdmesh.recipes.sections import Benchmark, Evaluation, Section

OWN_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


class Target(Section):
    url: Text = DEFAULT_URL
    """Any server with OpenAI's API. Also PDMESH_URL."""
    api_key: Secret | None = None
    """Its key. Also PDMESH_API_KEY."""
    name: Text | None = None
    """Of the run, in reports."""
    output: Text | None = None
    """The results folder. By default a new one in results/."""


class SweepFlags(Target, Benchmark):
    """Measure a server at each concurrency and rate, or replay a trace."""


class EvalFlags(Target, Evaluation):
    """Score a server on GSM8K, GPQA or LongBench v2. The task may come first, without --task."""


def _environ() -> dict[str, str]:
    return {key: os.environ.get(key, "") for key in map(variable, ("url", "api_key"))}


def _run(
    target: Target, name: str, benchmark: Benchmark | None, evaluation: Evaluation | None
) -> None:
    from pdmesh.bench import results  # Loads numpy, which other commands don't need.

    jobs, name = results.Jobs(benchmark, evaluation), target.name or name
    folder = Path(target.output) if target.output else results.default_folder(name)

    async def run() -> None:
        async with Gateway(target.url, next(iter(split_keys(target.api_key)), None)) as gateway:
            await gateway.model_name()  # A wrong URL leaves no folder behind.
            with results.recording(folder, name) as result:
                await jobs.run(gateway, result)

    asyncio.run(run())


def _own(flags: Target) -> dict[str, object]:
    return flags.model_dump(exclude_unset=True, exclude=set(Target.model_fields))


def sweep(context: typer.Context) -> None:
    flags = from_flags(SweepFlags, "bench sweep", context.args, _environ())
    _run(flags, "sweep", Benchmark.model_validate(_own(flags)), None)


def evaluate(context: typer.Context) -> None:
    arguments = context.args
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--task", *arguments]
    flags = from_flags(EvalFlags, "eval", arguments, _environ())
    _run(flags, flags.task, None, Evaluation.model_validate(_own(flags)))


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="RESULTS...", help="Results folders.")],
    html: Annotated[Path | None, typer.Option(help="Also write one report of them all.")] = None,
) -> None:
    """Show runs side by side. Exits with 1 if any evaluation's replies differ from the first's."""
    from pdmesh.bench import report, results

    runs, differs = list(map(results.read, folders)), False
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(folder)} for run, folder in zip(runs, folders, strict=True)]
    for run in runs:
        print(f"{run['name']}: {run['status']}")
        for point in run.get("benchmark", {}).get("points", []):
            print(f"  {report.describe_point(point)}")
        if "evaluation" in run:
            print(f"  {report.describe_evaluation(run['evaluation'])}")
    for first, other, differing in report.comparisons(runs):
        total, differs = len(first["evaluation"]["items"]), differs or bool(differing)
        print(
            f"{other['name']} against {first['name']}: {len(differing)} of {total} replies differ"
        )
        for a, b in differing:
            print(
                f"  item {a['index']}: {a.get('answer')} and {b.get('answer')}, of {a['expected']}"
            )
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(report.render(runs), "utf-8")
    raise typer.Exit(differs)
