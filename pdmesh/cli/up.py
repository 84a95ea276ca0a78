"""`pdmesh up` starts a whole mesh and serves."""

import asyncio
import contextlib
import logging
import os
import time
from typing import Annotated

import typer

from pdmesh.cli.chat import print_answer
from pdmesh.cli.options import LauncherName, Overrides, Variant
from pdmesh.client.gateway import GatewayClient, GatewayError
from pdmesh.config.settings import DEFAULT_HTTP_PORT, DEFAULT_MODEL
from pdmesh.errors import StartupError
from pdmesh.launch import launchers
from pdmesh.launch.plan import UpOptions, default_recipe, expand, for_supervisor
from pdmesh.launch.supervisor import RunningMesh, Supervisor
from pdmesh.recipes import rules
from pdmesh.recipes.findings import Findings, report
from pdmesh.recipes.load import RecipeOptions, load_single
from pdmesh.runtime.process import until_signal
from pdmesh.telemetry.log_writer import LogWriter
from pdmesh.telemetry.logs import STDOUT_FD, configure_logs

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 128


def up(
    file: Annotated[
        str | None,
        typer.Argument(metavar="[RECIPE]", help="A recipe to serve. The options win over it."),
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
    launcher: LauncherName = "local",
    sample: Annotated[
        str | None, typer.Option(metavar="QUESTION", help="Stream an answer to this once ready.")
    ] = None,
) -> None:
    """Start a whole mesh, and serve until Ctrl-C."""
    started = time.monotonic()
    configure_logs("up", "info")
    if file:
        values = {
            "gateway.host": host,
            "gateway.port": port,
            "workers.transport": transport,
            "prefill.count": prefill or None,
            "decode.count": decode,
        }
        changes = [f"{path}={value}" for path, value in values.items() if value is not None]
        changes += overrides or []
        if prefill == 0:
            changes.append("prefill=")  # An empty value removes the prefill workers.
        recipe = load_single(file, RecipeOptions(model, changes, variant), os.environ)
    elif variant:
        raise StartupError("--variant needs a recipe")
    else:
        num_prefill = 1 if prefill is None else prefill
        options = UpOptions(model, host, port, num_prefill, decode or 1, transport, overrides or [])
        recipe = default_recipe(options, os.environ)
        report(Findings(dict.fromkeys(rules.check(recipe))))
    configure_logs("up", "info", recipe.gateway.log_format)
    chosen = launchers.choose(launcher, for_supervisor(expand(recipe)), recipe.resources)

    async def on_ready(mesh: RunningMesh) -> None:
        _print_addresses(mesh, recipe.gateway.model_name, time.monotonic() - started)
        if sample:
            await _print_sample(mesh.gateway, sample)

    drain = asyncio.Event()
    # If printing blocked, `up` would neither restart its processes nor stop them.
    with contextlib.redirect_stdout(LogWriter(STDOUT_FD)):
        asyncio.run(until_signal(Supervisor(chosen, on_ready).run(drain), drain))


def _print_addresses(mesh: RunningMesh, model_name: str, elapsed_s: float) -> None:
    token = f", with the token in {mesh.token_path}" if mesh.token_path else ""
    print(
        f"pdmesh is ready after {elapsed_s:.1f} s, serving {model_name}\n"
        f"  page        {mesh.gateway.url}/\n"
        f"  OpenAI API  {mesh.gateway.url}/v1\n"
        f"  gRPC        {mesh.grpc_address}\n"
        f"  bootstrap   {mesh.bootstrap_address}{token}",
        flush=True,
    )


async def _print_sample(gateway: GatewayClient, question: str) -> None:
    print(f"\n> {question}", flush=True)
    messages = [{"role": "user", "content": question}]
    try:
        await print_answer(gateway, messages, max_tokens=SAMPLE_TOKENS, temperature=0)
    except GatewayError as error:
        log.warning("%s", error)
    else:
        print("\nServing until Ctrl-C.", flush=True)
