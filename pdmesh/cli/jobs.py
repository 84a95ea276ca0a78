"""`pdmesh bench sweep` and `pdmesh eval` run a job on a server, and `pdmesh compare` reads results.

The first two take a flag for each key of the recipe section that they run.
"""

import asyncio
import os
from pathlib import Path
from typing import Annotated

import typer

from pdmesh.client.gateway import DEFAULT_URL, GatewayClient
from pdmesh.config.settings import variable
from pdmesh.config.sources import from_flags
from pdmesh.config.values import Secret, Text, first_key
from pdmesh.recipes.sections import Benchmark, Evaluation, Section
from pdmesh.runtime.output import show, write_whole

OWN_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


class JobFlags(Section):
    """The flags that say where a job is sent, and where it is recorded."""

    url: Text = DEFAULT_URL
    """The job is sent to this server, which may be any with OpenAI's API. Also PDMESH_URL."""
    api_key: Secret | None = None
    """Requests carry this API key. With a mesh's admin key, the result also has its workers and
    their use. Also PDMESH_API_KEY."""
    name: Text | None = None
    """Reports call the run by this name."""
    output: Text | None = None
    """The results go to this folder. By default it is a new one in results/."""


class SweepFlags(JobFlags, Benchmark):
    """Measure a server at each concurrency and rate, or replay a trace."""


class EvalFlags(JobFlags, Evaluation):
    """Score a server on GSM8K, GPQA or LongBench v2. The task may come first, without --task."""


def _environ() -> dict[str, str]:
    return {key: os.environ.get(key, "") for key in map(variable, ("url", "api_key"))}


def _run(
    flags: JobFlags, name: str, benchmark: Benchmark | None, evaluation: Evaluation | None
) -> None:
    from pdmesh.bench import results  # This loads numpy, which other commands don't need.

    jobs = results.Jobs(benchmark, evaluation)
    name = flags.name or name
    folder = Path(flags.output) if flags.output else results.default_folder(name)

    async def run() -> None:
        async with GatewayClient(flags.url, first_key(flags.api_key)) as gateway:
            # A wrong URL, or a trace that doesn't fit, leaves no folder behind.
            model = await gateway.find_model(jobs.model_name)
            jobs.check_fit(model.context_length)
            with results.recording(folder, name) as result:
                await jobs.run(gateway, model, result)

    asyncio.run(run())


def _section_values(flags: JobFlags) -> dict[str, object]:
    return flags.model_dump(exclude_unset=True, exclude=set(JobFlags.model_fields))


def sweep(context: typer.Context) -> None:
    flags = from_flags(SweepFlags, "bench sweep", context.args, _environ())
    _run(flags, "sweep", Benchmark.model_validate(_section_values(flags)), None)


def evaluate(context: typer.Context) -> None:
    arguments = context.args
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--task", *arguments]
    flags = from_flags(EvalFlags, "eval", arguments, _environ())
    _run(flags, flags.task, None, Evaluation.model_validate(_section_values(flags)))


def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RESULTS...", help="The runs' results folders.")
    ],
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write one report of them all to this file."),
    ] = None,
) -> None:
    """Show runs side by side. Exits with 1 if any evaluation's replies differ from the first's."""
    from pdmesh.bench import describe, ranking, replies, report, results

    folders = [folder for given in folders for folder in results.variants_in(given)]
    runs = [results.read(folder) for folder in folders]
    if len({run["name"] for run in runs}) < len(runs):
        runs = [run | {"name": str(folder)} for run, folder in zip(runs, folders, strict=True)]
    for run in runs:
        show(describe.run(run))
    if text := ranking.as_text(runs):
        show(f"\n{text}")
    comparisons = replies.compare(runs)
    for comparison in comparisons:
        show(comparison.as_text())
    if html:
        write_whole(html, report.render(runs))
    if any(comparison.differing for comparison in comparisons):
        raise typer.Exit(1)
