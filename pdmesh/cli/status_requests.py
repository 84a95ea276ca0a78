"""Draws the entries of `/requests` for a terminal: the latest in a table, or one in full."""

import time
from collections.abc import Iterator, Sequence

from rich.text import Text

from pdmesh.cli.columns import Cell, plain, table
from pdmesh.client.gateway import Json

SHOWN_REQUESTS = 10
WATERFALL_WIDTH = 28
NARROW_WATERFALL_WIDTH = 12
ROOMY_WIDTH = 100
LABEL_WIDTH = 12
HALF_A_CELL = 0.5
# Each stage has a letter and a colour. Where stages overlap, the one listed later is shown.
MARKS = {
    "queue": ("q", "bright_black"),
    "prefill_queue": ("q", "bright_black"),
    "decode": ("d", "blue"),
    "prefill": ("p", "yellow"),
    "transfer": ("t", "magenta"),
}


def requests_view(requests: Sequence[Json], shows_models: bool, width: int) -> list[Text]:
    """Running requests come first, so that no later ones push them out of sight."""
    if not requests:
        return []
    is_roomy = width >= ROOMY_WIDTH
    stages = "queue prefill transfer decode" if is_roomy else "stages"
    titles = ["trace", "tokens", "TTFT", "total", "outcome", stages]
    running_first = sorted(requests, key=lambda request: request["outcome"] != "running")
    rows = []
    for request in running_first[:SHOWN_REQUESTS]:
        row: list[Cell] = [
            request["trace_id"],
            f"{request['prompt_tokens']}+{request['completion_tokens']}",
            _duration(request["first_token_s"]),
            _duration(request["duration_s"]),
            ", ".join([request["outcome"], *request["failovers"]]),
            _waterfall(request, WATERFALL_WIDTH if is_roomy else NARROW_WATERFALL_WIDTH),
        ]
        rows.append([*row, request["model"]] if shows_models else row)
    return table([*titles, "model"] if shows_models else titles, rows, width)


def request_view(request: Json) -> list[Text]:
    lines = [plain(f"{label:<{LABEL_WIDTH}}{value}") for label, value in _facts(request) if value]
    if request["stages"] or request["seen_stages"]:
        waterfall = _waterfall(request, 2 * WATERFALL_WIDTH)
        lines.append(Text(f"{'stages':<{LABEL_WIDTH}}").append_text(waterfall))
    return lines


def _facts(request: Json) -> Iterator[tuple[str, str | None]]:
    yield "id", request["id"]
    yield "reply id", request["response_id"] if request["response_id"] != request["id"] else None
    yield "trace", request["trace_id"]
    yield "request", f"{request['route']} from {request['client']}"
    yield "at", time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(request["created"]))
    yield "model", request["model"]
    status = f", status {request['status']}" if request["status"] else ""
    yield "outcome", f"{request['outcome']}{status}"
    yield "error", request["error"]
    yield "total", _duration(request["duration_s"])
    if not request["prompt_tokens"]:
        return
    prompt = f"{request['prompt_tokens']} in the prompt, {request['cached_tokens']} of them cached"
    yield "tokens", f"{prompt}; {request['completion_tokens']} generated"
    yield "prefill on", ", ".join(request["prefill_workers"])
    yield "decode on", ", ".join(request["decode_workers"])
    yield "failovers", ", ".join(request["failovers"])
    for stage in request["seen_stages"][-1:]:
        computed = f"{request['computed_tokens']} prompt tokens computed"
        yield "last seen", f"in {stage['name']} on {stage['worker']}, with {computed}"
    yield "TTFT", _duration(request["first_token_s"])
    for name, seconds in request["first_token_stages"].items():
        yield "", f"{_duration(seconds):>8}  {name}"
    yield "KV reads", _duration(request["transfer_s"] or None)
    if request["mean_itl_s"] is not None:
        longest = _duration(request["max_itl_s"])
        yield "ITL", f"{_duration(request['mean_itl_s'])} on average, {longest} at most"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _waterfall(request: Json, width: int) -> Text:
    """A dot stands for time in no known stage. Of the short KV reads, only the last is shown."""
    cells = [(".", "bright_black")] * width
    scale = width / request["duration_s"]
    stages = [*request["stages"], *request.get("seen_stages", [])]
    reads = [stage for stage in stages if stage["name"] == "transfer"]
    hidden = [read for read in reads[:-1] if read["duration_s"] * scale < HALF_A_CELL]
    for stage in sorted(stages, key=lambda stage: list(MARKS).index(stage["name"])):
        if stage in hidden:
            continue
        first = min(int(stage["start_s"] * scale), width - 1)
        last = min(round((stage["start_s"] + stage["duration_s"]) * scale), width)
        for column in range(first, max(first + 1, last)):
            cells[column] = MARKS[stage["name"]]
    return Text.assemble(*cells)
