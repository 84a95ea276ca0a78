"""`pdmesh up` starts a whole mesh and serves."""

import asyncio
import contextlib
import logging
import os
import re
import time
from pathlib import Path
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
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
RECIPE_SUFFIXES = (".yaml", ".yml", ".json")


def up(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL|RECIPE",
            help="A Hugging Face name such as ORG/MODEL, a model's folder, or a recipe file. "
            "Options override what a recipe says.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Serve this Hugging Face model, or this folder.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="HOST", help="The gateway listens on this address.", show_default="127.0.0.1"
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="PORT",
            help="The HTTP API listens on this port.",
            show_default=str(DEFAULT_HTTP_PORT),
        ),
    ] = None,
    prefill: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Start this many prefill workers. With 0, decode workers compute the prompts.",
            show_default="1",
        ),
    ] = None,
    decode: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Start this many decode workers.", show_default="1"),
    ] = None,
    transport: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Move KV over this transport: auto, mooncake, mooncake_tcp, nixl, grpc or fake.",
            show_default="auto",
        ),
    ] = None,
    overrides: Overrides = None,
    variant: Variant = None,
    launcher: LauncherName = "local",
    sample: Annotated[
        str | None,
        typer.Option(
            metavar="QUESTION", help="Stream an answer to this question once the mesh is ready."
        ),
    ] = None,
) -> None:
    """Start a whole mesh, and serve until Ctrl-C."""
    started = time.monotonic()
    configure_logs("up", "info")
    file = source
    if source and _is_model(source):
        if model not in (None, source):
            raise StartupError(f"two models were given, {source} and --model {model}; give one")
        model = source
        file = None
    if file:
        values = {
            "gateway.host": host,
            "gateway.port": port,
            "workers.transport": transport,
            "prefill.count": prefill,
            "decode.count": decode,
        }
        changes = [f"{path}={value}" for path, value in values.items() if value is not None]
        changes += overrides or []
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
        names = [settings.model_name for settings in recipe.gateway.for_each_model()]
        _print_addresses(mesh, ", ".join(names), time.monotonic() - started)
        if sample:
            await _print_sample(mesh.gateway, sample)

    drain = asyncio.Event()
    # If printing blocked, `up` would neither restart its processes nor stop them.
    with contextlib.redirect_stdout(LogWriter(STDOUT_FD)):
        asyncio.run(until_signal(Supervisor(chosen, on_ready).run(drain), drain))


def _is_model(source: str) -> bool:
    """A name on the hub looks like a path, but its first part is no folder here."""
    path = Path(source)
    if os.path.isdir(path):
        if not os.path.isfile(path / "config.json"):
            raise StartupError(f"{source} is no recipe file, and no model: it has no config.json")
        return True
    if os.path.lexists(path) or path.suffix.lower() in RECIPE_SUFFIXES:
        return False
    if HUB_NAME.fullmatch(source) and not os.path.isdir(path.parent):
        return True
    raise StartupError(
        f"{source}: no such file or folder; check the path, or give a model on the hub as --model"
    )


def _print_addresses(mesh: RunningMesh, served: str, elapsed_s: float) -> None:
    token = f", with the token in {mesh.token_path}" if mesh.token_path else ""
    print(
        f"pdmesh is ready after {elapsed_s:.1f} s, serving {served}\n"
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
