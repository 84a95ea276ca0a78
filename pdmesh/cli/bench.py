"""pdmesh bench"""

import asyncio
import enum
import json
from typing import Annotated

import typer

from pdmesh.bench.load import Figures, Load
from pdmesh.cli.options import AsJson, Url
from pdmesh.client.gateway import DEFAULT_URL, Gateway
from pdmesh.errors import StartupError

app = typer.Typer(no_args_is_help=True, help="Measure a running server.")


class Workload(enum.StrEnum):
    CHAT = "chat"
    INTERFERENCE = "interference"


def _count(help: str, default: int) -> object:
    return typer.Option(min=1, help=f"{help} (chat only).", show_default=str(default))


@app.command()
def serve(
    url: Url = DEFAULT_URL,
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
        async with Gateway(url) as gateway:
            load = Load(gateway, await gateway.model_name(), vocab_size, seed)
            await load.request(16, 4)  # Warms up.
            return await (load.chat(**given) if workload is Workload.CHAT else load.interference())

    figures = asyncio.run(measure())
    if as_json:
        print(json.dumps({"version": 1, "workload": workload, **figures}))
        return
    for name, value in figures.items():
        print(f"{name:<28}{round(value, 2):>10g}")
