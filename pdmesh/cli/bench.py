"""`pdmesh bench serve` measures a server, and `pdmesh bench transfer` measures KV handoffs."""

import asyncio
import enum
import json
import os
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from pdmesh.bench.load import Figures, LoadGenerator
from pdmesh.cli.help import Group
from pdmesh.cli.options import ApiKey, AsJson, ServedName, Url
from pdmesh.cli.parsing import Command
from pdmesh.client.gateway import DEFAULT_URL, GatewayClient
from pdmesh.config.settings import PrefillSettings, flag
from pdmesh.config.sources import resolve
from pdmesh.errors import StartupError
from pdmesh.kv_transfer.transport.available import candidates
from pdmesh.runtime.output import show, show_figures
from pdmesh.telemetry.logs import configure_logs

JSON_VERSION = 1
WARM_UP_INPUT_LEN = 16
WARM_UP_OUTPUT_LEN = 4
FIGURE_TITLES = {
    "requests": "requests",
    "duration_s": "duration, s",
    "output_tokens_per_s": "output tokens/s",
    "median_first_token_s": "median TTFT, s",
    "median_gap_ms": "median ITL, ms",
    "longest_gap_ms": "max ITL, ms",
    "long_prompts": "long prompts",
    "long_prompt_first_token_s": "long prompts' TTFT, s",
}

app = typer.Typer(
    cls=Group, no_args_is_help=True, help="Measure a running server, or KV transfers."
)


class Workload(enum.StrEnum):
    CHAT = "chat"
    INTERFERENCE = "interference"


def _chat_option(help: str, default: int) -> object:
    return typer.Option(
        min=1, metavar="N", help=f"{help}, in the chat workload.", show_default=str(default)
    )


@app.command(cls=Command)
def serve(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ServedName = None,
    workload: Annotated[
        Workload,
        typer.Option(
            metavar="chat|interference",
            help="`chat` measures throughput. `interference` measures the ITL beside long prompts.",
        ),
    ] = Workload.CHAT,
    requests: Annotated[int | None, _chat_option("Send this many requests", 24)] = None,
    concurrency: Annotated[int | None, _chat_option("Run this many requests at once", 8)] = None,
    input_len: Annotated[int | None, _chat_option("Give each prompt this many tokens", 256)] = None,
    output_len: Annotated[int | None, _chat_option("Give each answer this many tokens", 64)] = None,
    vocab_size: Annotated[
        int, typer.Option(min=2, metavar="N", help="Prompts use token ids below this.")
    ] = 32000,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The same seed gives the same prompts.")
    ] = None,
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
        raise StartupError(f"{flag(next(iter(given)))} is for --workload chat only")

    async def measure() -> Figures:
        async with GatewayClient(url, api_key) as gateway:
            card = await gateway.find_model(model)
            load = LoadGenerator(gateway, card.name, vocab_size, seed)
            await load.request(WARM_UP_INPUT_LEN, WARM_UP_OUTPUT_LEN)
            return await (load.chat(**given) if workload is Workload.CHAT else load.interference())

    figures = asyncio.run(measure())
    if as_json:
        show_figures(json.dumps({"version": JSON_VERSION, "workload": workload, **figures}))
        return
    lines = [f"{FIGURE_TITLES[name]:<28}{round(value, 2):>10g}" for name, value in figures.items()]
    show_figures("\n".join(lines))


class Cache(enum.StrEnum):
    LARGE = "large"
    SMALL = "small"


@app.command(cls=Command)
def transfer(
    transport: Annotated[
        str, typer.Option(metavar="NAME", help="Move KV over this transport.")
    ] = "auto",
    cache: Annotated[
        Cache,
        typer.Option(
            metavar="large|small",
            help="A page of 16 tokens has 2 MiB in `large`, and 128 KiB in `small`.",
        ),
    ] = Cache.LARGE,
    tokens: Annotated[
        int, typer.Option(min=1, metavar="N", help="The prompt has this many tokens.")
    ] = 8192,
    runs: Annotated[
        int, typer.Option(min=1, metavar="N", help="Run each case this many times.")
    ] = 5,
    slices: Annotated[bool, typer.Option(help="Also time unequal TP without staging.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time KV handoffs between processes on this machine, beside one contiguous block."""
    from pdmesh.bench.transfer import measure  # Only this command needs numpy.
    from pdmesh.kv_transfer.transport.base import Network, TransportConfig

    configure_logs("bench", "info")
    settings = resolve(PrefillSettings, {"transport": transport}, os.environ)
    names = candidates(settings.transport, Counter())[:1]
    network = Network(settings.host, settings.host).for_rank(settings, 0)
    transport_config = TransportConfig(names, network, settings.staging_buffer_mb << 20)

    async def report() -> None:
        cases = []
        if not as_json:
            show(f"{names[0]}, {cache} cache, {tokens} tokens")
            show(f"{'case':<22}{'path':<8}{'ranges':>10}{'GB/s':>8}{'block':>8}{'ratio':>8}")
        async for case in measure(transport_config, cache, tokens, runs, slices):
            cases.append(asdict(case))
            if not as_json:
                path = "staged" if case.staged else "direct"
                rates = f"{case.gb_per_s:>8.3f}{case.block_gb_per_s:>8.2f}{case.ratio:>8.2f}"
                show_figures(f"{case.case:<22}{path:<8}{case.ranges:>10}{rates}")
        if as_json:
            run = {"transport": names[0], "cache": cache, "tokens": tokens}
            show_figures(json.dumps({"version": JSON_VERSION, **run, "cases": cases}))

    asyncio.run(report())
