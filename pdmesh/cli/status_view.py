"""Draws a mesh and its recent requests for a terminal."""

from collections.abc import Iterator, Sequence

from rich import filesize
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pdmesh.client.gateway import Json

COLUMNS = [
    "worker",
    "state",
    "address",
    "active",
    "pages",
    "cached",
    "prefilled",
    "KV read",
    "engine",
]
ROOMY_WIDTH = 100
"""In a narrower terminal, the columns stand closer together so that no address is cut short."""
SHOWN_REQUESTS = 10
WATERFALL_WIDTH = 28
# Each stage has a letter and a colour. Where stages overlap, the one listed later is shown.
MARKS = {
    "queue": ("q", "bright_black"),
    "prefill_queue": ("q", "bright_black"),
    "decode": ("d", "blue"),
    "prefill": ("p", "yellow"),
    "transfer": ("t", "magenta"),
}


def _plain(text: str) -> Text:
    """Blanks control characters, so that text from a worker can't move the cursor."""
    return Text("".join(character if character.isprintable() else " " for character in text))


def mesh_view(
    mesh: Json, why_not_ready: str | None, width: int, requests: Sequence[Json] = ()
) -> RenderableType:
    models = mesh.get("models", [])  # Older gateways report no such list.
    has_several = len(models) > 1
    if has_several:
        parts = [part for model in models for part in _model_view(model, mesh["workers"], width)]
        names = [model["name"] for model in models]
        if strays := [worker for worker in mesh["workers"] if worker["model"] not in names]:
            parts += ["", "Workers of no served model:", _workers(strays, width)]
    else:
        parts = ["", _workers(mesh["workers"], width)]
    notes = [_plain(note) for worker in mesh["workers"] for note in _notes(worker)]
    if notes:
        parts += ["", *notes]
    if requests:
        parts += ["", _requests(requests, has_several)]
    return Group(
        _state(f"{len(models)} models" if has_several else mesh["model"], why_not_ready),
        _plain(f"gRPC {mesh['grpc']}, bootstrap {mesh['bootstrap']}"),
        *parts,
    )


def _state(name: str, why_not_ready: str | None) -> Text:
    return _plain(f"{name}: not ready, {why_not_ready}" if why_not_ready else f"{name}: ready")


def _model_view(model: Json, workers: Sequence[Json], width: int) -> list[RenderableType]:
    own = [worker for worker in workers if worker["model"] == model["name"]]
    return ["", _state(model["name"], model["reason"]), *([_workers(own, width)] if own else [])]


def _workers(workers: Sequence[Json], width: int) -> Table:
    table = Table(*COLUMNS, box=None, pad_edge=False, collapse_padding=width < ROOMY_WIDTH)
    for worker in workers:
        cells = [
            *(worker[name] for name in ("id", "state", "address", "requests_active")),
            f"{worker['pages_in_use']}/{worker['pages_total']}",
            worker["pages_cached"],
            worker["prompt_tokens_computed"],
            filesize.decimal(worker["kv_bytes_received"]) if worker["role"] == "decode" else "",
            worker.get("engine", "pdmesh"),  # Older gateways report no engine.
        ]
        table.add_row(*(_plain(str(cell)) for cell in cells))
    return table


def _notes(worker: Json) -> Iterator[str]:
    name = worker["id"]
    if version := worker.get("engine_version"):
        yield f"{name} runs {worker['engine']} {version}"
    if missing := worker.get("missing_features"):
        yield f"{name} gets no requests that need: {', '.join(missing)}"
    for pair in worker["pairings"]:
        agreed = pair["transport"] and f"{pair['transport']}, {pair['terms']}"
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


def _requests(requests: Sequence[Json], shows_models: bool) -> Table:
    columns = "trace", "tokens", "TTFT", "total", "outcome", "queue prefill transfer decode"
    table = Table(*columns, box=None, pad_edge=False)
    if shows_models:
        table.add_column("model")
    for request in requests[:SHOWN_REQUESTS]:
        ttft_s = request["first_token_s"]
        table.add_row(
            request["trace_id"][:8],
            f"{request['prompt_tokens']}+{request['completion_tokens']}",
            "" if ttft_s is None else f"{ttft_s:.2f} s",
            f"{request['duration_s']:.2f} s",
            ", ".join([request["outcome"], *request["failovers"]]),
            _waterfall(request),
            *([_plain(request["model"])] if shows_models else []),
        )
    return table


def _waterfall(request: Json) -> Text:
    cells = [(" ", "")] * WATERFALL_WIDTH
    scale = WATERFALL_WIDTH / request["duration_s"]
    for stage in sorted(request["stages"], key=lambda stage: list(MARKS).index(stage["name"])):
        first = min(int(stage["start_s"] * scale), WATERFALL_WIDTH - 1)
        last = min(round((stage["start_s"] + stage["duration_s"]) * scale), WATERFALL_WIDTH)
        for column in range(first, max(first + 1, last)):
            cells[column] = MARKS[stage["name"]]
    return Text.assemble(*cells)
