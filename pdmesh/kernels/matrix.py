"""A weight matrix, [out, in], as it comes from a checkpoint: in floats, or quantised."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kv.views import FP8

INT8_GROUP = 64
"""This many consecutive inputs of a row share one int8 scale."""
INT8_MAX = 127
ROWS_AT_ONCE = 1024
"""Weights are quantised in slices of this many rows, which bounds the float32 copy."""
E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E2M1_VALUES = E2M1_MAGNITUDES + [-magnitude for magnitude in E2M1_MAGNITUDES]
"""The value of each 4-bit code."""


@functools.cache
def _e2m1_values(device: torch.device) -> Tensor:
    return torch.tensor(E2M1_VALUES, device=device)


@dataclass(frozen=True)
class Quantised:
    """weight[o, i] is the value of codes[o, i], times scales[o, i // group] * row_scales[o]."""

    bits: int
    """Codes have 8 bits (e4m3 or int8, with float32 scales) or 4 (e2m1, with e4m3 scales)."""
    group: int
    """This many consecutive inputs share a scale."""
    codes: Tensor
    """Each code has a byte, which is signed for int8. Kernels pack 4-bit codes in pairs."""
    scales: Tensor
    row_scales: Tensor
    """With int8 these are all 1."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantise(self) -> Tensor:
        if self.codes.dtype is torch.int8:
            values = self.codes.float()
        elif self.bits == 8:
            values = self.codes.view(FP8).float()
        else:
            values = _e2m1_values(self.codes.device)[self.codes.long()]
        scales = self.scales.float() * self.row_scales[:, None]
        return values * scales.repeat_interleave(self.group, 1)[:, : self.shape[1]]


Matrix = Tensor | Quantised


def to_int8(weight: Tensor) -> Quantised:
    """Rounds symmetrically, with a scale for each group that maps its largest weight to 127."""
    num_rows, num_inputs = weight.shape
    codes = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(num_rows, -(-num_inputs // INT8_GROUP))
    smallest_scale = torch.finfo(torch.float32).tiny  # A group of zeros must not divide by zero.
    for start in range(0, num_rows, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        padded = functional.pad(weight[rows].float(), (0, -num_inputs % INT8_GROUP))
        groups = torch.unflatten(padded, 1, (-1, INT8_GROUP))
        scales[rows] = (groups.abs().amax(2) / INT8_MAX).clamp(min=smallest_scale)
        codes[rows] = (groups / scales[rows, :, None]).round().flatten(1)[:, :num_inputs]
    return Quantised(8, INT8_GROUP, codes, scales, row_scales=torch.ones(num_rows))


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Turns each byte of a row into two: its low 4 bits, and then its high 4 bits."""
    return torch.stack([packed & 0xF, packed >> 4], 2).flatten(1)


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.dequantise() if isinstance(matrix, Quantised) else matrix


def storage(matrix: Matrix) -> object:
    """Returns a key for how the matrix is stored. Matrices with equal keys can be stacked."""
    return (matrix.bits, matrix.group) if isinstance(matrix, Quantised) else "floats"


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenates the matrices' rows."""
    if len(set(map(storage, matrices))) > 1:
        raise ValueError("they are not quantised alike")
    if len(matrices) == 1:
        return matrices[0]
    quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
    if not quantised:
        return torch.cat(list(map(as_floats, matrices)))
    return replace(
        quantised[0],
        codes=torch.cat([matrix.codes for matrix in quantised]),
        scales=torch.cat([matrix.scales for matrix in quantised]),
        row_scales=torch.cat([matrix.row_scales for matrix in quantised]),
    )
