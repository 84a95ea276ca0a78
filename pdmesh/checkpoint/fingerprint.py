"""Identifies a model by content, cheaply: neither its path nor its sharding matters."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pdmesh.checkpoint.files import read_config, weight_files
from pdmesh.checkpoint.tensors import TensorHeader, read_headers
from pdmesh.v1.worker_pb2 import ModelFingerprint

SAMPLES_PER_TENSOR = 8
SAMPLE_BYTES = 1024
DIGEST_CHARACTERS = 16
PROVENANCE_KEYS = {"_name_or_path", "transformers_version"}


class _TensorDigest(NamedTuple):
    """Workers of every version must agree on these fields and on their order."""

    name: str
    dtype: str
    shape: list[int]
    digest: str


def fingerprint(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelFingerprint:
    config = read_config(folder, overrides)
    tensors: list[_TensorDigest] = []
    for path in weight_files(folder):
        tensors += _tensor_digests(path)
    return ModelFingerprint(
        config=_digest_json({key: config[key] for key in config.keys() - PROVENANCE_KEYS}),
        tokenizer=tokenizer_digest(folder),
        weights=_digest_json(sorted(tensors)),
    )


def tokenizer_digest(folder: Path) -> str:
    return _digest((folder / "tokenizer.json").read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_CHARACTERS]


def _digest_json(value: object) -> str:
    return _digest(json.dumps(value, sort_keys=True).encode())


def _tensor_digests(path: Path) -> Iterator[_TensorDigest]:
    tensors = list(read_headers(path))
    with path.open("rb") as file:
        for tensor in tensors:
            samples = _read_samples(file.fileno(), tensor)
            yield _TensorDigest(tensor.name, tensor.dtype, tensor.shape, _digest(samples))


def _read_samples(descriptor: int, tensor: TensorHeader) -> bytes:
    """Reads evenly spread samples, the first at the tensor's start and the last at its end."""
    tensor_bytes = tensor.end - tensor.start
    sample_bytes = min(SAMPLE_BYTES, tensor_bytes)
    last_offset = tensor_bytes - sample_bytes
    offsets = (last_offset * i // (SAMPLES_PER_TENSOR - 1) for i in range(SAMPLES_PER_TENSOR))
    return b"".join(os.pread(descriptor, sample_bytes, tensor.start + offset) for offset in offsets)
