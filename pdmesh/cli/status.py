"""`pdmesh status` shows a running mesh, watches it, or waits until it is ready."""

import asyncio
import contextlib
import json
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from pdmesh.cli.options import AdminKey, AsJson, Url
from pdmesh.cli.status_view import mesh_view
from pdmesh.client.gateway import DEFAULT_URL, GatewayClient, GatewayError
from pdmesh.errors import StartupError
from pdmesh.runtime import output

REFRESH_S = 1.0
PIPE_WIDTH = 1000
"""A program that reads the output gets whole lines, with no cell cut short."""


def status(
    url: Url = DEFAULT_URL,
    admin_api_key: AdminKey = None,
    as_json: AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep the view up to date, and add recent requests.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Only wait until the mesh is ready. This needs no key.")
    ] = False,
) -> None:
    """Show a mesh's workers and how they are paired. Exits with 1 unless every model is ready."""
    gateway = GatewayClient(url, admin_api_key)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    if [watch, wait, as_json].count(True) > 1:
        raise StartupError("give only one of --watch, --wait and --json")
    if wait:
        asyncio.run(_wait(gateway))
        return
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_watch(gateway, console))
        return

    async def show() -> int:
        async with gateway:
            mesh = await gateway.get("/mesh")
            why_not_ready = await gateway.why_not_ready()
        if as_json:
            output.show(json.dumps(mesh, indent=2))
        else:
            console.print(mesh_view(mesh, why_not_ready, console.width))
        are_all_ready = all(model["ready"] for model in mesh.get("models", []))
        return 0 if are_all_ready and not why_not_ready else 1

    raise typer.Exit(asyncio.run(show()))


async def _wait(gateway: GatewayClient) -> None:
    async with gateway:
        last_printed = None
        while why_not_ready := await gateway.why_not_ready():
            if why_not_ready != last_printed:
                print(f"not ready: {why_not_ready}", flush=True)
            last_printed = why_not_ready
            await asyncio.sleep(REFRESH_S)
    print(f"pdmesh is ready at {gateway.url}")


async def _watch(gateway: GatewayClient, console: Console) -> None:
    """On a terminal each view replaces the last. Otherwise they follow each other."""

    async def view() -> RenderableType:
        try:
            mesh = await gateway.get("/mesh")
            recent = await gateway.get("/requests")
        except GatewayError as error:
            return Text(str(error))
        return mesh_view(mesh, await gateway.why_not_ready(), console.width, recent["requests"])

    async with gateway:
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            while True:
                if console.is_terminal:
                    live.update(await view(), refresh=True)
                else:
                    console.print(await view(), "")
                await asyncio.sleep(REFRESH_S)
