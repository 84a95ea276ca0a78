"""pdmesh up"""

import asyncio
import logging
import os
import time
from typing import Annotated

import typer

from pdmesh.cli.chat import print_answer
from pdmesh.cli.options import Launcher, Overrides, Variant
from pdmesh.client.gateway import GatewayError
from pdmesh.config.settings import DEFAULT_HTTP_PORT, DEFAULT_MODEL
from pdmesh.errors import StartupError
from pdmesh.launch import launchers
from pdmesh.launch.plan import Wishes, expand, for_supervisor, recipe_of
from pdmesh.launch.process import until_signal
from pdmesh.launch.supervisor import Running, Supervisor
from pdmesh.recipes import load, rules
from pdmesh.recipes.findings import Findings, report
from pdmesh.recipes.recipe import Recipe
from pdmesh.telemetry.logs import configure_logs

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 128


def up(
    file: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="The options win over it.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face model name, or a folder.", show_default=DEFAULT_MODEL),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(help="Address that the gateway listens on.", show_default="127.0.0.1"),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="Port of the HTTP API.", show_default=str(DEFAULT_HTTP_PORT))
    ] = None,
    prefill: Annotated[
        int | None, typer.Option(min=0, help="Prefill workers. 0 is aggregated.", show_default="1")
    ] = None,
    decode: Annotated[
        int | None, typer.Option(min=1, help="Decode workers.", show_default="1")
    ] = None,
    transport: Annotated[
        str | None,
        typer.Option(help="auto, mooncake, mooncake_tcp, nixl, grpc or fake.", show_default="auto"),
    ] = None,
    overrides: Overrides = None,
    variant: Variant = None,
    launcher: Launcher = "local",
    sample: Annotated[
        str | None, typer.Option(metavar="QUESTION", help="Stream an answer to this once ready.")
    ] = None,
) -> None:
    """Start a whole mesh, and serve until Ctrl-C."""
    started, overrides = time.monotonic(), overrides or []
    configure_logs("up", "info")
    if file:
        given = {"gateway.host": host, "gateway.port": port, "workers.transport": transport}
        given |= {"prefill.count": prefill or None, "decode.count": decode}
        options = [f"{path}={value}" for path, value in given.items() if value is not None]
        overrides = [*options, *overrides, *["prefill="] * (prefill == 0)]
        recipe = load.only(file, load.Changes(model, overrides, variant), os.environ)
    elif variant:
        raise StartupError("--variant needs a recipe")
    else:
        counts = 1 if prefill is None else prefill, decode or 1
        recipe = _from_options(Wishes(model, host, port, *counts, transport, overrides))
    configure_logs("up", "info", recipe.gateway.log_format)
    chosen = launchers.choose(launcher, for_supervisor(expand(recipe)), recipe.resources)

    async def on_ready(mesh: Running) -> None:
        gateway, elapsed_s = mesh.gateway, time.monotonic() - started
        print(
            f"pdmesh is ready after {elapsed_s:.1f} s, serving {recipe.gateway.model_name}\n"
            f"  page        {gateway.url}/\n"
            f"  OpenAI API  {gateway.url}/v1\n"
            f"  gRPC        {mesh.grpc_address}\n"
            f"  bootstrap   {mesh.bootstrap_address}"
            + (f", with the token in {mesh.token_path}" if mesh.token_path else ""),
            flush=True,
        )
        try:
            if sample:
                print(f"\n> {sample}", flush=True)
                question = {"role": "user", "content": sample}
                await print_answer(gateway, [question], max_tokens=SAMPLE_TOKENS, temperature=0)
                print("\nServing until Ctrl-C.", flush=True)
        except GatewayError as error:
            log.warning("%s", error)

    drain = asyncio.Event()
    asyncio.run(until_signal(Supervisor(chosen, on_ready).run(drain), drain))


def _from_options(wishes: Wishes) -> Recipe:
    recipe = recipe_of(wishes, os.environ)
    report(Findings(dict.fromkeys(rules.check(recipe))))
    return recipe
