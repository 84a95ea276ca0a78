"""Identifies a model by content, cheaply: neither its path nor its sharding matters."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pdmesh.checkpoint.files import read_config, weight_files
from pdmesh.checkpoint.tensors import headers
from pdmesh.v1.worker_pb2 import ModelFingerprint

SAMPLES_PER_TENSOR = 8
SAMPLE_BYTES = 1024
PROVENANCE_KEYS = {"_name_or_path", "transformers_version"}


def fingerprint(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelFingerprint:
    config = read_config(folder, overrides)
    tensors = sorted(entry for path in weight_files(folder) for entry in _tensor_digests(path))
    return ModelFingerprint(
        config=_digest_json({key: config[key] for key in config.keys() - PROVENANCE_KEYS}),
        tokenizer=tokenizer_digest(folder),
        weights=_digest_json(tensors),
    )


def tokenizer_digest(folder: Path) -> str:
    return _digest((folder / "tokenizer.json").read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _digest_json(value: object) -> str:
    return _digest(json.dumps(value, sort_keys=True).encode())


def _tensor_digests(path: Path) -> Iterator[tuple[str, str, list[int], str]]:
    """Each tensor's name, type and shape, and a digest of evenly spread samples of it."""
    tensors = list(headers(path))
    with path.open("rb") as file:
        for tensor in tensors:
            size = min(SAMPLE_BYTES, tensor.end - tensor.start)
            room = tensor.end - tensor.start - size
            samples = b"".join(
                os.pread(file.fileno(), size, tensor.start + room * i // (SAMPLES_PER_TENSOR - 1))
                for i in range(SAMPLES_PER_TENSOR)
            )
            yield tensor.name, tensor.dtype, tensor.shape, _digest(samples)
