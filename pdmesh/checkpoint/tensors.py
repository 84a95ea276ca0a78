"""The headers of a checkpoint's safetensors files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pdmesh.checkpoint.files import weight_files
from pdmesh.errors import StartupError


@dataclass(frozen=True)
class Header:
    name: str
    dtype: str
    shape: list[int]
    start: int
    end: int
    """Where its bytes lie in the file."""


def headers(path: Path) -> Iterator[Header]:
    try:
        with path.open("rb") as file:
            file_bytes = path.stat().st_size
            header_bytes = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(min(header_bytes, file_bytes)))
        entries.pop("__metadata__", None)
        for name, tensor in entries.items():
            start, end = (8 + header_bytes + offset for offset in tensor["data_offsets"])
            if not 0 <= start <= end <= file_bytes:
                raise ValueError(f"the file ends before tensor {name} does")
            yield Header(name, tensor["dtype"], tensor["shape"], start, end)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is not a whole safetensors file: {error}") from None


def text_name(name: str) -> str:
    """What a multimodal checkpoint's tensor would be called in its language model alone."""
    return name.replace("language_model.", "", 1)


def tensor_sizes(folder: Path) -> dict[str, int]:
    """Bytes, by `text_name`."""
    every = (header for path in weight_files(folder) for header in headers(path))
    return {text_name(header.name): header.end - header.start for header in every}
