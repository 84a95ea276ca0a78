"""Reads a data set or a trace one row at a time, and names the row that is wrong."""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from pdmesh.errors import StartupError

R = TypeVar("R", bound=BaseModel)
NumberedRows = Iterator[tuple[str, object]]
"""Each row comes with its place in the file. A table's row is a mapping from its header's names."""
Kinds = tuple[type[BaseModel], ...]
Lines = Iterator[tuple[int, str]]

SEPARATORS = ",;\t|"
MAX_LINES_TO_HEADER = 50
MAX_CELL_CHARACTERS = 2**31 - 1
MAX_QUOTED_CHARACTERS = 60
PARQUET_BATCH_ROWS = 1024


class _RowError(ValueError):
    """The message starts with the row's place."""


def read_rows(path: Path, *kinds: type[R]) -> Iterator[R]:
    """Yields every row as the first of `kinds` whose columns the first row has."""
    kind = None
    try:
        for place, row in _numbered(path, kinds):
            if not isinstance(row, dict):
                raise _RowError(f"{place}: expected an object, and found {_quoted(row)}")
            kind = kind or min(kinds, key=lambda each: len(_missing(each, row)))
            yield _typed(row, kind, place)
    except _RowError as error:
        raise StartupError(f"{path}, {error}") from None
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise StartupError(f"can't read {path}: save it as CSV or JSON, in UTF-8") from None
    except ValueError as error:
        raise StartupError(f"can't read {path}: {error}") from None
    if kind is None:
        raise StartupError(f"{path} has no rows")


def _quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_QUOTED_CHARACTERS else f"{text[:MAX_QUOTED_CHARACTERS]}…"


def _folded(name: str) -> str:
    """Names that differ only in case, spaces or punctuation mean the same column."""
    return re.sub(r"[\W_]+", "", name).casefold()


def _required(kind: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items() if field.is_required()]


def _missing(kind: type[BaseModel], names: Iterable[str]) -> list[str]:
    present = set(map(_folded, names))
    return [column for column in _required(kind) if _folded(column) not in present]


@functools.lru_cache
def _spellings(kind: type[BaseModel], names: tuple[str, ...]) -> dict[str, str]:
    """Returns the file's name for each column that it has. The kind's own spelling wins."""
    spellings = {}
    for name, field in kind.model_fields.items():
        column = field.alias or name
        found = [each for each in names if each == column]
        found = found or [each for each in names if _folded(each) == _folded(column)]
        if len(found) > 1:
            raise ValueError(f"{found[0]!r} and {found[1]!r} both name {column}; remove one")
        if found:
            spellings[column] = found[0]
    return spellings


def _typed(row: dict[str, object], kind: type[R], place: str) -> R:
    values = {column: row[name] for column, name in _spellings(kind, tuple(row)).items()}
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        parts = [place, *map(str, problem["loc"][:1]), reason[0].lower() + reason[1:]]
        has_value = problem["loc"] and problem["type"] != "missing"
        found = f" (found {_quoted(problem['input'])})" if has_value else ""
        raise _RowError(": ".join(parts) + found) from None


def _numbered(path: Path, kinds: Kinds) -> NumberedRows:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _list_rows(_read_parquet(path))
        return
    with path.open(encoding="utf-8-sig") as file:
        filled = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        number, first = next(filled, (0, ""))
        if not first:
            return
        lines = enumerate(itertools.chain([first], file), number)
        opening = "" if suffix in (".csv", ".tsv") else first.lstrip()[0]
        if opening == "[":
            yield from _list_rows(from_json("\n" * (number - 1) + first + file.read()))
        elif opening == "{" or suffix in (".json", ".jsonl"):
            yield from _json_lines(lines)
        else:
            yield from _table_rows(lines, kinds)


def _read_parquet(path: Path) -> Iterator[object]:
    try:
        from pyarrow import dataset
    except ImportError:
        message = "Parquet needs pdmesh's 'eval' extra; in a clone, run `make install-eval`"
        raise ValueError(message) from None
    for batch in dataset.dataset(path).to_batches(batch_size=PARQUET_BATCH_ROWS):
        yield from batch.to_pylist()


def _list_rows(rows: Iterable[object]) -> NumberedRows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


def _json_lines(lines: Lines) -> NumberedRows:
    for number, line in lines:
        if line.strip():
            try:
                yield f"line {number}", from_json(line.rstrip())
            except ValueError as error:
                reason = str(error).replace("line 1 ", "")
                found = f"each line must be one object, and this is {_quoted(line.strip())}"
                raise _RowError(f"line {number}: invalid JSON: {reason}; {found}") from None


def _find_header(lines: Lines, kinds: Kinds) -> tuple[int, str, str]:
    """Returns the number, text and separator of the first line that has a kind's columns."""
    nearest: tuple[int, Sequence[str]] | None = None
    for number, line in itertools.islice(lines, MAX_LINES_TO_HEADER):
        for separator, kind in itertools.product(SEPARATORS, kinds):
            missing = _missing(kind, line.split(separator))
            if not missing:
                _spellings(kind, tuple(line.rstrip("\n").split(separator)))  # Refuses a repeat.
                return number, line, separator
            if len(missing) < len(nearest[1] if nearest else _required(kind)):
                nearest = (number, missing)
    if nearest:
        raise _RowError(f"line {nearest[0]}: the header has no column {', '.join(nearest[1])}")
    expected = "; or ".join(", ".join(_required(kind)) for kind in kinds)
    raise ValueError(f"its first {MAX_LINES_TO_HEADER} lines have no header with {expected}")


def _table_rows(lines: Lines, kinds: Kinds) -> NumberedRows:
    header_number, header_line, separator = _find_header(lines, kinds)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    table = csv.reader(
        itertools.chain([header_line], (line for _, line in lines)),
        delimiter=separator,
        skipinitialspace=f"{separator} " in header_line,
        strict=True,
    )
    number = header_number  # A quoted cell can span lines. This is where the next row starts.
    try:
        header = next(table)
        number = header_number + table.line_num
        for cells in table:
            if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
                counts = f"it has {len(cells)} cells, and the header has {len(header)}"
                raise _RowError(f"line {number}: {counts}; quote any cell with {separator!r} in it")
            if "".join(cells).strip() and cells != header:
                yield f"line {number}", dict(zip(header, cells, strict=False))
            number = header_number + table.line_num
    except csv.Error as error:
        raise _RowError(f"line {number}: {error}; check its quotes") from None
