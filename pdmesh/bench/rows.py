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


def read_rows(path: Path, kind: type[R]) -> list[R]:
    rows = []
    try:
        for place, row in _numbered(path):
            try:
                is_text = isinstance(row, str)
                rows.append(
                    kind.model_validate_json(str(row)) if is_text else kind.model_validate(row)
                )
            except ValidationError as error:
                problem = error.errors(include_input=False)[0]
                reason = ": ".join([*map(str, problem["loc"][:1]), problem["msg"].lower()])
                raise StartupError(f"{path}, {place}: {reason}") from None
    except OSError as error:
        raise StartupError(f"can't read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise StartupError(f"can't read {path}: save it as UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise StartupError(f"can't read {path}: {error}") from None
    if not rows:
        raise StartupError(f"{path} has no rows")
    return rows


def _numbered(path: Path) -> Iterator[tuple[str, object]]:
    """Each is an object, or the JSON text of one."""
    if path.suffix.lower() == ".parquet":
        try:
            from pyarrow import parquet
        except ImportError:
            raise ValueError("Parquet needs pdmesh's 'eval' extra") from None
        objects = parquet.read_table(path).to_pylist()
    elif (text := path.read_bytes().decode("utf-8-sig")).lstrip().startswith("["):
        objects = json.loads(text)
    elif path.suffix.lower() == ".csv":
        csv.field_size_limit(max(len(text), csv.field_size_limit()))
        table = csv.DictReader(io.StringIO(text, newline=""), strict=True)
        for row in table:
            if None in row:
                raise ValueError(f"line {table.line_num} has more fields than the header")
            if any(row.values()):
                yield f"line {table.line_num}", row
        return
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        yield from ((f"line {number}", line) for number, line in lines if line.strip())
        return
    yield from ((f"row {number}", row) for number, row in enumerate(objects, 1))
