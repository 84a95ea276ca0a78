"""Compares an instruction set's kernels with the portable ones, to the bit, as a worker starts.

A faulty compiler, emulator or CPU would otherwise give wrong answers in silence.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pdmesh.kernels.base import Kernels
from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kernels.cpu.precision import PORTABLE, Precision
from pdmesh.kernels.quantise import to_int4, to_int8
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import TokenSpan
from pdmesh.kv.views import dtype_name

NUM_ROWS = 70
"""So many rows reach the tiles for prompts, and a second block of keys."""
BATCH_SIZES = (1, 8, NUM_ROWS)
DEPTH = 160
COLUMNS = 80
HEAD_DIM = 32


def first_difference(instruction_set: str, precision: Precision) -> str | None:
    """Returns the name of a kernel whose result differs from the portable one's, if any does."""
    found = _results(NativeKernels(instruction_set, 1, precision))
    expected = _results(NativeKernels(PORTABLE, 1, precision))
    for (name, result), (_, portable_result) in zip(found, expected, strict=True):
        if not torch.equal(result, portable_result):
            return name
    return None


def _results(kernels: Kernels) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(NUM_ROWS, DEPTH, generator=generator)
    weight = torch.randn(COLUMNS, DEPTH, generator=generator) / DEPTH**0.5
    yield "the norm", kernels.rms_norm(x, weight[0], 1e-5)
    matrices = {
        "float32": weight,
        "float16": weight.half(),
        "bfloat16": weight.bfloat16(),
        "int8": to_int8(weight),
        "int4": to_int4(weight),
    }
    for name, matrix in matrices.items():
        layer = kernels.gated_linear(matrix, matrix)
        outputs = [layer(x[:rows]) for rows in BATCH_SIZES]
        yield f"the product with {name} weights", torch.cat(outputs)
    yield "attention", _attend(kernels, x.view(NUM_ROWS, -1, HEAD_DIM))


def _attend(kernels: Kernels, heads: Tensor) -> Tensor:
    """The first two of [row, head, dim] are K and V, and the rest are queries."""
    dtype = KvDtype(dtype_name(kernels.product_dtype))
    geometry = Geometry(NUM_ROWS, Layout.NHD, dtype, (CacheGroup(1, 1, HEAD_DIM, HEAD_DIM),))
    cache = KvMemory(geometry, [1], kernels.device).layers[0][0]
    attention = kernels.attention([TokenSpan(0, NUM_ROWS, [[0]])], NUM_ROWS)
    attention.write(cache, heads[:, :1], heads[:, 1:2])
    return attention.attend(cache, heads[:, 2:], HEAD_DIM**-0.5)
