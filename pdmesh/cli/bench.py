"""pdmesh bench"""

import asyncio
import enum
import json
import os
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from pdmesh.bench.load import Figures, Load
from pdmesh.cli.options import ApiKey, AsJson, Url
from pdmesh.client.gateway import DEFAULT_URL, Gateway
from pdmesh.config.settings import PrefillSettings
from pdmesh.config.sources import resolve
from pdmesh.errors import StartupError
from pdmesh.telemetry.logs import configure_logs
from pdmesh.transport.available import candidates

app = typer.Typer(no_args_is_help=True, help="Measure a running server, or KV transfers.")


class Workload(enum.StrEnum):
    CHAT = "chat"
    INTERFERENCE = "interference"


def _count(help: str, default: int) -> object:
    return typer.Option(min=1, help=f"{help} (chat only).", show_default=str(default))


@app.command()
def serve(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    workload: Annotated[
        Workload,
        typer.Option(help="chat measures throughput; interference, stalls by long prompts."),
    ] = Workload.CHAT,
    requests: Annotated[int | None, _count("Requests in all", 24)] = None,
    concurrency: Annotated[int | None, _count("Requests at a time", 8)] = None,
    input_len: Annotated[int | None, _count("Tokens in each prompt", 256)] = None,
    output_len: Annotated[int | None, _count("Tokens in each answer", 64)] = None,
    vocab_size: Annotated[int, typer.Option(min=2, help="Prompts use ids below this.")] = 32000,
    seed: Annotated[int | None, typer.Option(help="Repeats the same prompts.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send a workload to any server with OpenAI's completions API."""
    shape = {
        "requests": requests,
        "concurrency": concurrency,
        "input_len": input_len,
        "output_len": output_len,
    }
    given = {name: value for name, value in shape.items() if value is not None}
    if given and workload is not Workload.CHAT:
        raise StartupError(f"--{next(iter(given)).replace('_', '-')} is for --workload chat only")

    async def measure() -> Figures:
        async with Gateway(url, api_key) as gateway:
            load = Load(gateway, await gateway.model_name(), vocab_size, seed)
            await load.request(16, 4)  # Warms up.
            return await (load.chat(**given) if workload is Workload.CHAT else load.interference())

    figures = asyncio.run(measure())
    if as_json:
        print(json.dumps({"version": 1, "workload": workload, **figures}))
        return
    for name, value in figures.items():
        print(f"{name:<28}{round(value, 2):>10g}")


class Cache(enum.StrEnum):
    LARGE = "large"
    SMALL = "small"


@app.command()
def transfer(
    transport: Annotated[str, typer.Option(help="As the setting of that name.")] = "auto",
    cache: Annotated[
        Cache, typer.Option(help="Pages of 16 tokens are 2 MiB in large, and 128 KiB in small.")
    ] = Cache.LARGE,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in the prompt.")] = 8192,
    runs: Annotated[int, typer.Option(min=1, help="Runs of each case.")] = 5,
    slices: Annotated[bool, typer.Option(help="Also time unequal TP without staging.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time KV handoffs between processes on this machine, beside one contiguous block."""
    from pdmesh.bench.transfer import measure  # Loads numpy, which other commands don't need.
    from pdmesh.transport.base import Network, Wiring

    configure_logs("bench", "info")
    settings = resolve(PrefillSettings, {"transport": transport}, os.environ)
    names = candidates(settings.transport, Counter())[:1]
    network = Network(
        settings.host, settings.host, None, settings.rdma_devices, settings.rdma_gid_index
    )
    wiring = Wiring(names, network, settings.staging_buffer_mb << 20)

    async def report() -> None:
        cases = []
        if not as_json:
            print(f"{names[0]}, {cache} cache, {tokens} tokens")
            print(f"{'case':<22}{'path':<8}{'ranges':>10}{'GB/s':>8}{'block':>8}{'ratio':>8}")
        async for r in measure(wiring, cache, tokens, runs, slices):
            cases.append(asdict(r))
            if not as_json:
                path = "staged" if r.staged else "direct"
                rates = f"{r.gb_per_s:>8.3f}{r.block_gb_per_s:>8.2f}{r.ratio:>8.2f}"
                print(f"{r.case:<22}{path:<8}{r.ranges:>10}{rates}", flush=True)
        if as_json:
            run = {"transport": names[0], "cache": cache, "tokens": tokens}
            print(json.dumps({"version": 1, **run, "cases": cases}))

    asyncio.run(report())
