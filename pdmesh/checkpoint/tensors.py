"""Reads the headers of a checkpoint's safetensors files."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pdmesh.checkpoint.files import weight_files
from pdmesh.errors import StartupError

LENGTH_PREFIX_BYTES = 8
FLOAT_BYTES = {"F32": 4, "BF16": 2, "F16": 2}


@dataclass(frozen=True)
class TensorHeader:
    name: str
    dtype: str
    shape: list[int]
    start: int
    end: int
    """The tensor's bytes lie from `start` to `end` in the file."""


def read_headers(path: Path) -> Iterator[TensorHeader]:
    try:
        with path.open("rb") as file:
            file_bytes = path.stat().st_size
            header_bytes = int.from_bytes(file.read(LENGTH_PREFIX_BYTES), "little")
            entries = json.loads(file.read(min(header_bytes, file_bytes)))
        entries.pop("__metadata__", None)
        data_start = LENGTH_PREFIX_BYTES + header_bytes
        for name, tensor in entries.items():
            start, end = (data_start + offset for offset in tensor["data_offsets"])
            if not 0 <= start <= end <= file_bytes:
                raise ValueError(f"the file ends before tensor {name} does")
            yield TensorHeader(name, tensor["dtype"], tensor["shape"], start, end)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is not a whole safetensors file: {error}") from None


def all_headers(folder: Path) -> Iterator[TensorHeader]:
    for path in weight_files(folder):
        yield from read_headers(path)


def text_name(name: str) -> str:
    """Returns the name that a multimodal checkpoint's tensor has in its language model alone."""
    return name.replace("language_model.", "", 1)


def tensor_sizes(folder: Path) -> dict[str, int]:
    """Returns each tensor's size in bytes, by its `text_name`."""
    return {text_name(header.name): header.end - header.start for header in all_headers(folder)}


def main_float_type(headers: Iterable[TensorHeader]) -> str:
    """Returns the type that most of the matrices' floats have. Quantised ones count as BF16."""
    num_weights: Counter[str] = Counter()
    for header in headers:
        if len(header.shape) > 1:
            dtype = header.dtype if header.dtype in FLOAT_BYTES else "BF16"
            num_weights[dtype] += math.prod(header.shape)
    return max(FLOAT_BYTES, key=num_weights.__getitem__)
