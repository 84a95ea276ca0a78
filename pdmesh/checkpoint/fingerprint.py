"""Identifies a model by content, cheaply: neither its path nor its sharding matters."""

import hashlib
import json
import os
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pdmesh.checkpoint.files import read_config, weight_files
from pdmesh.checkpoint.tensors import TensorHeader, read_headers
from pdmesh.v1.worker_pb2 import ModelFingerprint

SAMPLES_PER_TENSOR = 8
SAMPLE_BYTES = 1024
DIGEST_CHARACTERS = 16
PROVENANCE_KEYS = {"_name_or_path", "transformers_version"}
READING_THREADS = 32
"""On a network file system each read waits for a round trip, so many are kept in flight."""
TENSORS_PER_BATCH = 64
SERIAL_WAIT_S = 0.2
"""Threads take over once reads have waited this long in all. On files in the page cache they would
only contend for the interpreter."""
MAX_GAP_BYTES = 16 << 10

_Sample = tuple[int, int]
"""Where in its file a sample starts and ends."""


class _TensorDigest(NamedTuple):
    """Workers of every version must agree on these fields and on their order."""

    name: str
    dtype: str
    shape: list[int]
    digest: str


def fingerprint(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelFingerprint:
    config = read_config(folder, overrides)
    tensors = _tensor_digests(weight_files(folder))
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


def _tensor_digests(paths: list[Path]) -> list[_TensorDigest]:
    with ThreadPoolExecutor(READING_THREADS, "fingerprint") as threads:
        batches: deque[tuple[Path, list[TensorHeader]]] = deque()
        for path, tensors in zip(paths, threads.map(_in_file_order, paths), strict=True):
            for first in range(0, len(tensors), TENSORS_PER_BATCH):
                batches.append((path, tensors[first : first + TENSORS_PER_BATCH]))
        digests = []
        started = _time_off_cpu()
        while batches and _time_off_cpu() - started < SERIAL_WAIT_S:
            digests += _digest_batch(*batches.popleft())
        for result in [threads.submit(_digest_batch, *batch) for batch in batches]:
            digests += result.result()
        return digests


def _time_off_cpu() -> float:
    return time.monotonic() - time.thread_time()


def _in_file_order(path: Path) -> list[TensorHeader]:
    return sorted(read_headers(path), key=lambda tensor: tensor.start)


def _digest_batch(path: Path, tensors: list[TensorHeader]) -> list[_TensorDigest]:
    samples_by_tensor = list(map(_samples, tensors))
    with path.open("rb") as file:
        read = _read_together(file.fileno(), set(chain(*samples_by_tensor)))
    digests = []
    for tensor, samples in zip(tensors, samples_by_tensor, strict=True):
        digest = _digest(b"".join(read[sample] for sample in samples))
        digests.append(_TensorDigest(tensor.name, tensor.dtype, tensor.shape, digest))
    return digests


def _samples(tensor: TensorHeader) -> list[_Sample]:
    """Returns evenly spread samples, the first at the tensor's start and the last at its end."""
    tensor_bytes = tensor.end - tensor.start
    sample_bytes = min(SAMPLE_BYTES, tensor_bytes)
    last_offset = tensor_bytes - sample_bytes
    offsets = (last_offset * i // (SAMPLES_PER_TENSOR - 1) for i in range(SAMPLES_PER_TENSOR))
    return [(tensor.start + offset, tensor.start + offset + sample_bytes) for offset in offsets]


def _read_together(descriptor: int, samples: set[_Sample]) -> dict[_Sample, bytes]:
    """Reads samples that lie near each other in one call."""
    runs: list[list[_Sample]] = []
    for start, end in sorted(samples):
        if not runs or start - runs[-1][-1][1] > MAX_GAP_BYTES:
            runs.append([])
        runs[-1].append((start, end))
    read = {}
    for run in runs:
        run_start = run[0][0]
        data = os.pread(descriptor, max(end for _, end in run) - run_start, run_start)
        for start, end in run:
            read[start, end] = data[start - run_start : end - run_start]
    return read
