"""The format of results.json, which holds every published figure and where it was measured."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

ROOT = Path(__file__).resolve().parent.parent
RESULTS_FILE = Path("benchmarks/results.json")
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Figure:
    """A number in a table. A figure has a value, a range, or both."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    standard_error: float | None = None
    digits: int = 0
    """How many decimal places are shown."""
    within_noise: bool = False
    """The figure is a ratio of two figures whose ranges overlap."""
    samples: tuple[float, ...] = ()
    """Each run's own value, where those were recorded."""


Cell = Figure | str


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Cell]]
    """A row's first cell is its name."""

    def figure(self, row_name: str, column: str) -> Figure:
        for row in self.rows:
            if row[0] == row_name:
                cell = row[self.header.index(column)]
                if isinstance(cell, Figure):
                    return cell
        raise LookupError(f"the table has no figure in row {row_name!r}, column {column!r}")


@dataclass(frozen=True, kw_only=True)
class Result:
    """What one benchmark measured, and on what."""

    cpu: str
    cores: int
    commit: str
    command: str
    runs: int | None = None
    note: str = ""
    """A remark that holds for these figures only, and so is dropped when they are replaced."""
    tables: list[Table]


RESULTS = TypeAdapter(dict[str, Result])


def load(root: Path) -> dict[str, Result]:
    """Returns the checkout's results, by the name of the page's block that shows each."""
    path = root / RESULTS_FILE
    stored = json.loads(path.read_text(encoding="utf-8"))
    if stored["version"] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has version {stored['version']}, and {FORMAT_VERSION} is expected"
        )
    return RESULTS.validate_python(stored["results"])


def save(root: Path, results: dict[str, Result]) -> None:
    plain = RESULTS.dump_python(results, mode="json", exclude_defaults=True)
    text = _as_json({"version": FORMAT_VERSION, "results": plain})
    (root / RESULTS_FILE).write_text(text + "\n", encoding="utf-8")


def _as_json(value: Any, indent: str = "") -> str:
    """Puts each row of a table on one line, so that a diff shows which rows changed."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [
            f"{inner}{json.dumps(key)}: {_as_json(item, inner)}" for key, item in value.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and not isinstance(value[0], str):
        lines = [inner + _as_json(item, inner) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)
