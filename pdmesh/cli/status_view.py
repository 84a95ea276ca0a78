"""Draws a mesh for a terminal. Older gateways lack some of `/mesh`'s fields, hence each `get`."""

import time
from collections.abc import Iterator, Sequence

from rich import filesize
from rich.console import Group, RenderableType
from rich.text import Text

from pdmesh.cli.columns import Cell, plain, table
from pdmesh.client.gateway import Json
from pdmesh.kv_transfer.protocol.pairings import describe_differences

IDENTITY_COLUMNS = ["worker", "role", "state", "address", "engine", "model", "revision"]
LOAD_COLUMNS = ["worker", "active", "pages", "cached", "prefilled", "KV read"]
UNKNOWN = "-"


def mesh_view(mesh: Json, why_not_ready: str | None, width: int) -> RenderableType:
    models = mesh.get("models", [])
    workers = mesh["workers"]
    parts: list[RenderableType] = []
    if len(models) > 1:
        heading = _state(f"{len(models)} models", why_not_ready)
        for model in models:
            own = [worker for worker in workers if worker["model"] == model["name"]]
            parts += ["", _state(model["name"], model["reason"], model), *_workers(own, width)]
        names = [model["name"] for model in models]
        if strays := [worker for worker in workers if worker["model"] not in names]:
            parts += ["", "Workers of no served model:", *_workers(strays, width)]
    else:
        heading = _state(mesh["model"], why_not_ready, *models)
        parts += ["", *_workers(workers, width)]
    notes = [*_warnings(mesh), *(plain(note) for worker in workers for note in _notes(worker))]
    if notes:
        parts += ["", *notes]
    return Group(heading, plain(f"gRPC {mesh['grpc']}, bootstrap {mesh['bootstrap']}"), *parts)


def _state(name: str, why_not_ready: str | None, model: Json | None = None) -> Text:
    if why_not_ready:
        return plain(f"{name}: not ready, {why_not_ready}")
    shortfalls = [
        f"{counts['ready']} of {counts['expected']} {role}"
        for role, counts in (model or {}).get("roles", {}).items()
        if counts["ready"] < counts["expected"]
    ]
    if shortfalls:
        return plain(f"{name}: ready, with only {' and '.join(shortfalls)} workers")
    return plain(f"{name}: ready")


def _workers(workers: Sequence[Json], width: int) -> list[Text]:
    if not workers:
        return []
    identities = table(IDENTITY_COLUMNS, list(map(_identity, workers)), width)
    return [*identities, Text(), *table(LOAD_COLUMNS, list(map(_load, workers)), width)]


def _identity(worker: Json) -> list[Cell]:
    is_unused = worker.get("unused_reason") and worker["state"] == "ready"
    state = "unused" if is_unused else worker["state"]
    return [
        worker["id"],
        worker["role"],
        plain(state, "" if state == "ready" else "yellow"),
        worker["address"],
        worker.get("engine", "pdmesh"),
        worker["model"],
        worker["revision"] or UNKNOWN,
    ]


def _load(worker: Json) -> list[Cell]:
    """An unreachable worker's figures are old, so they are left out."""
    if worker["state"] == "unreachable":
        return [worker["id"], *[UNKNOWN] * (len(LOAD_COLUMNS) - 1)]
    return [
        worker["id"],
        worker["requests_active"],
        f"{worker['pages_in_use']}/{worker['pages_total']}",
        worker["pages_cached"],
        worker["prompt_tokens_computed"],
        filesize.decimal(worker["kv_bytes_received"]) if worker["role"] == "decode" else "",
    ]


def _clock_time(unix_time: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix_time))


def _warnings(mesh: Json) -> Iterator[Text]:
    for lost in mesh.get("lost_workers", []):
        when = _clock_time(lost["lost_at"])
        yield plain(f"{lost['id']} ({lost['role']}) was lost at {when}", "yellow")
    for worker in mesh["workers"]:
        if reason := worker.get("unused_reason"):
            yield plain(f"{worker['id']} is unused: {reason}", "yellow")


def _notes(worker: Json) -> Iterator[str]:
    name = worker["id"]
    if returned_at := worker.get("returned_at"):
        yield f"{name} was lost, and returned at {_clock_time(returned_at)}"
    if reason := worker.get("switch_reason"):
        yield f"{name} switched to {worker['role']}: {reason}"
    if version := worker.get("engine_version"):
        yield f"{name} runs {worker['engine']} {version}"
    if missing := worker.get("missing_features"):
        yield f"{name} gets no requests that need: {', '.join(missing)}"
    for pair in worker["pairings"]:
        differences = describe_differences(pair.get("differences", []))
        agreed = pair["transport"] and f"{pair['transport']}, {pair['terms']}{differences}"
        detail = pair["reason"] or agreed or "handshake under way"
        yield f"{pair['prefill']} -> {name}: {pair['state']}, {detail}"
    for kind, count in worker["fallbacks"].items():
        yield f"{name} fell back: {kind} x{count}"
    if checked := worker["guesses_checked"]:
        acceptance = worker["guesses_accepted"] / checked
        yield f"{name} accepted {acceptance:.0%} of {checked} draft tokens"
    if worker["requests_retracted"]:
        yield f"{name} ran out of pages, and retracted x{worker['requests_retracted']}"
    if worker["pages_quarantined"]:
        yield f"{name} has {worker['pages_quarantined']} pages in quarantine"
