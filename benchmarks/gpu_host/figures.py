"""Carries figures from the stages to the report. A stage that ends early keeps those it has."""

import json
from pathlib import Path
from typing import Any

FILE_NAME = "figures.jsonl"
BANDWIDTH = "peak bytes/s"
ARITHMETIC = "peak FLOP/s"
HANDOFF = "handoff GB/s, "
"""The name of each handoff's figure begins with this."""


def record(folder: Path, name: str, value: float | str) -> None:
    with (folder / FILE_NAME).open("a") as file:
        print(json.dumps([name, value]), file=file)
    print(f"{name}: {value}", flush=True)


def read(folder: Path) -> dict[str, Any]:
    path = folder / FILE_NAME
    return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}


def rate_name(model: str, batch_name: str, engine: str) -> str:
    return f"{model}, {batch_name}, {engine} tokens/s"
