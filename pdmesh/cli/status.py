"""pdmesh status"""

import asyncio
import json

import typer
from rich import filesize
from rich.console import Console
from rich.table import Table

from pdmesh.cli.options import AdminKey, AsJson, Url
from pdmesh.client.gateway import DEFAULT_URL, Gateway, Json

COLUMNS = ["worker", "state", "address", "active", "pages", "cached", "prefilled", "KV read"]


def status(url: Url = DEFAULT_URL, admin_api_key: AdminKey = None, as_json: AsJson = False) -> None:
    """Show a mesh's workers and how they are paired. Exits with 1 unless it is ready."""

    async def ask() -> tuple[Json, str | None]:
        async with Gateway(url, admin_api_key) as gateway:
            return await gateway.get("/mesh"), await gateway.why_not_ready()

    mesh, obstacle = asyncio.run(ask())
    if as_json:
        print(json.dumps(mesh, indent=2))
    else:
        _print(mesh, obstacle)
    raise typer.Exit(1 if obstacle else 0)


def _print(mesh: Json, obstacle: str | None) -> None:
    print(f"{mesh['model']}: " + (f"not ready, {obstacle}" if obstacle else "ready"))
    print(f"gRPC {mesh['grpc']}, bootstrap {mesh['bootstrap']}\n")
    table, notes = Table(*COLUMNS, box=None, pad_edge=False), []
    for worker in mesh["workers"]:
        name = worker["id"]
        table.add_row(
            name,
            worker["state"],
            worker["address"],
            str(worker["requests_active"]),
            f"{worker['pages_in_use']}/{worker['pages_total']}",
            str(worker["pages_cached"]),
            str(worker["prompt_tokens_computed"]),
            filesize.decimal(worker["kv_bytes_received"]) if worker["role"] == "decode" else "",
        )
        for pair in worker["pairings"]:
            agreed = pair["transport"] and f"{pair['transport']}, {pair['terms']}"
            detail = pair["reason"] or agreed or "handshake under way"
            notes.append(f"{pair['prefill']} -> {name}: {pair['state']}, {detail}")
        notes += [f"{name} fell back: {kind} x{n}" for kind, n in worker["fallbacks"].items()]
        if checked := worker["guesses_checked"]:
            notes.append(
                f"{name} accepted {worker['guesses_accepted'] / checked:.0%} of {checked} guesses"
            )
        if worker["requests_retracted"]:
            notes.append(f"{name} ran out of pages, and retracted x{worker['requests_retracted']}")
        if worker["pages_quarantined"]:
            notes.append(f"{name} has {worker['pages_quarantined']} pages in quarantine")
    Console(markup=False, highlight=False).print(table)
    if notes:
        print("", *notes, sep="\n")
