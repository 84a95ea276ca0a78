"""`pdmesh status` shows a running mesh, watches it, or waits until it is ready."""

import asyncio
import contextlib
import json
from typing import Annotated
from urllib.parse import quote

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live

from pdmesh.cli.columns import plain
from pdmesh.cli.options import AdminKey, AsJson, Url
from pdmesh.cli.status_requests import request_view, requests_view
from pdmesh.cli.status_view import mesh_view
from pdmesh.client.gateway import DEFAULT_URL, STATUS_TIMEOUT_S, GatewayClient, GatewayError
from pdmesh.errors import ExitError, StartupError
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
    request_id: Annotated[
        str | None,
        typer.Option(
            "--request",
            metavar="ID",
            help="Show where this request's time went. ID is a request's, a reply's or a trace's.",
        ),
    ] = None,
) -> None:
    """Show a mesh's workers and how they are paired. Exits with 1 unless every model is ready."""
    gateway = GatewayClient(url, admin_api_key, read_timeout_s=STATUS_TIMEOUT_S)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    if [watch, wait, as_json].count(True) > 1:
        raise StartupError("give only one of --watch, --wait and --json")
    if request_id is not None:
        if watch or wait:
            raise StartupError("--request can't be used with --watch or --wait")
        asyncio.run(_show_request(gateway, console, request_id, as_json))
        return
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


async def _show_request(
    gateway: GatewayClient, console: Console, request_id: str, as_json: bool
) -> None:
    async with gateway:
        found = await gateway.get(f"/requests?id={quote(request_id, safe='')}")
    if not all("route" in request for request in found["requests"]) or not found["requests"]:
        raise ExitError(f"the gateway at {gateway.url} is too old to look up a request")
    if as_json:
        output.show(json.dumps(found, indent=2))
        return
    views = [Group(*request_view(request)) for request in found["requests"]]
    for number, view in enumerate(views):
        console.print(Group("", view) if number else view)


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
            return plain(error)
        has_several = len(mesh.get("models", [])) > 1
        return Group(
            mesh_view(mesh, await gateway.why_not_ready(), console.width),
            "",
            *requests_view(recent["requests"], has_several, console.width),
        )

    async with gateway:
        with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
            while True:
                if console.is_terminal:
                    live.update(await view(), refresh=True)
                else:
                    console.print(await view(), "")
                await asyncio.sleep(REFRESH_S)
