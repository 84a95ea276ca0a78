"""A weight matrix, [out, in], as it comes from a checkpoint: in floats, or quantised."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kv.views import FP8

INT8_GROUP = 64
ROWS_AT_ONCE = 1024
E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


@functools.cache
def _e2m1(device: torch.device) -> Tensor:
    return torch.tensor(E2M1, device=device)


@dataclass(frozen=True)
class Quantised:
    """weight[o, i] is the value of codes[o, i], times scales[o, i // group] * row_scales[o]."""

    bits: int
    """8 for e4m3 or int8, with float32 scales, or 4 for e2m1, with e4m3 scales."""
    group: int
    codes: Tensor
    """A byte each, signed for int8, whose row scales are 1. Kernels pack 4-bit codes in pairs."""
    scales: Tensor
    row_scales: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantise(self) -> Tensor:
        if self.codes.dtype is torch.int8:
            values = self.codes.float()
        elif self.bits == 8:
            values = self.codes.view(FP8).float()
        else:
            values = _e2m1(self.codes.device)[self.codes.long()]
        scales = self.scales.float() * self.row_scales[:, None]
        return values * scales.repeat_interleave(self.group, 1)[:, : self.shape[1]]


Matrix = Tensor | Quantised


def to_int8(weight: Tensor) -> Quantised:
    """Rounds to the nearest of 255 steps, which each group's largest weight sets."""
    codes = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(len(weight), -(-weight.shape[1] // INT8_GROUP))
    for start in range(0, len(weight), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        padded = functional.pad(weight[rows].float(), (0, -weight.shape[1] % INT8_GROUP))
        groups = torch.unflatten(padded, 1, (-1, INT8_GROUP))
        scales[rows] = (groups.abs().amax(2) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        codes[rows] = (groups / scales[rows, :, None]).round().flatten(1)[:, : weight.shape[1]]
    return Quantised(8, INT8_GROUP, codes, scales, torch.ones(len(weight)))


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Each byte of a row as its low half and then its high half."""
    return torch.stack([packed & 15, packed >> 4], 2).flatten(1)


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.dequantise() if isinstance(matrix, Quantised) else matrix


def storage(matrix: Matrix) -> object:
    """Matrices can be stacked if this is equal."""
    return (matrix.bits, matrix.group) if isinstance(matrix, Quantised) else "floats"


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of each in turn."""
    if len(set(map(storage, matrices))) > 1:
        raise ValueError("they are not quantised alike")
    if len(matrices) == 1:
        return matrices[0]
    if not isinstance(first := matrices[0], Quantised):
        return torch.cat(list(map(as_floats, matrices)))
    codes, scales, row_scales = (
        torch.cat([getattr(matrix, name) for matrix in matrices])
        for name in ("codes", "scales", "row_scales")
    )
    return replace(first, codes=codes, scales=scales, row_scales=row_scales)
