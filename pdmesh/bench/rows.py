"""Reads a data set or a trace, and names the row that is wrong."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from pdmesh.errors import StartupError

R = TypeVar("R", bound=BaseModel)
NumberedRows = Iterator[tuple[str, object]]
"""Each row comes with its place in the file, and is an object or the JSON text of one."""


def read_rows(path: Path, kind: type[R]) -> list[R]:
    try:
        rows = [_typed(row, kind, f"{path}, {place}") for place, row in _numbered(path)]
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise StartupError(f"can't read {path}: save it as UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise StartupError(f"can't read {path}: {error}") from None
    if not rows:
        raise StartupError(f"{path} has no rows")
    return rows


def _typed(row: object, kind: type[R], place: str) -> R:
    try:
        return kind.model_validate_json(row) if isinstance(row, str) else kind.model_validate(row)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        reason = ": ".join([*map(str, problem["loc"][:1]), problem["msg"].lower()])
        raise StartupError(f"{place}: {reason}") from None


def _numbered(path: Path) -> NumberedRows:
    if path.suffix.lower() == ".parquet":
        return _list_rows(_read_parquet(path))
    text = path.read_bytes().decode("utf-8-sig")
    if text.lstrip().startswith("["):
        return _list_rows(json.loads(text))
    return _csv_rows(text) if path.suffix.lower() == ".csv" else _json_lines(text)


def _read_parquet(path: Path) -> list[object]:
    try:
        from pyarrow import parquet
    except ImportError:
        message = "Parquet needs pdmesh's 'eval' extra; in a clone, run `make install-eval`"
        raise ValueError(message) from None
    return list(parquet.read_table(path).to_pylist())


def _list_rows(rows: list[object]) -> NumberedRows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


def _csv_rows(text: str) -> NumberedRows:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    table = csv.DictReader(io.StringIO(text, newline=""), strict=True)
    for row in table:
        if None in row:
            raise ValueError(f"line {table.line_num} has more fields than the header")
        if any(row.values()):
            yield f"line {table.line_num}", row


def _json_lines(text: str) -> NumberedRows:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield f"line {number}", line
