"""pdmesh up"""

import asyncio
import logging
import os
import time
from typing import Annotated

import typer

from pdmesh.cli.chat import print_answer
from pdmesh.client.gateway import GatewayError
from pdmesh.config.settings import DEFAULT_HTTP_PORT, DEFAULT_MODEL
from pdmesh.errors import StartupError
from pdmesh.launch.cores import this_machine
from pdmesh.launch.plan import Plan, Wishes, make_plan
from pdmesh.launch.process import until_signal
from pdmesh.launch.supervisor import Running, Supervisor
from pdmesh.rpc.options import listen
from pdmesh.telemetry.logs import configure_logs

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 128


def up(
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
    prefill: Annotated[int, typer.Option(min=0, help="Prefill workers. 0 is aggregated.")] = 1,
    decode: Annotated[int, typer.Option(min=1, help="Decode workers.")] = 1,
    transport: Annotated[
        str | None,
        typer.Option(help="auto, mooncake, mooncake_tcp, nixl, grpc or fake.", show_default="auto"),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="ROLE.KEY=VALUE", help="Any setting; may be repeated."),
    ] = None,
    sample: Annotated[
        str | None, typer.Option(metavar="QUESTION", help="Stream an answer to this once ready.")
    ] = None,
) -> None:
    """Start a whole mesh on this machine, and serve until Ctrl-C."""
    started = time.monotonic()
    configure_logs("up", "info")
    wishes = Wishes(model, host, port, prefill, decode, transport, overrides or [])
    plan = make_plan(wishes, this_machine(), os.environ)
    configure_logs("up", "info", plan.gateway.log_format)
    _prepare(plan)

    async def on_ready(mesh: Running) -> None:
        gateway, elapsed_s = mesh.gateway, time.monotonic() - started
        print(
            f"pdmesh is ready after {elapsed_s:.1f} s, serving {plan.gateway.model_name}\n"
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
    asyncio.run(until_signal(Supervisor(plan, on_ready).run(drain), drain))


def _prepare(plan: Plan) -> None:
    """Finds the common mistakes before anything starts, and downloads each model once."""
    from pdmesh.models.families import fetch  # Loads numpy, which other commands don't need.

    try:
        listen(plan.gateway.host, plan.gateway.port).close()
    except OSError as error:
        raise StartupError(f"{error.strerror}; see --host and --port") from None
    for name in dict.fromkeys(worker.model for worker in plan.workers):
        fetch(name)
