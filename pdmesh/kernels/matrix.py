"""A weight matrix, [out, in], as it comes from a checkpoint: in floats, or quantised."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdmesh.kv.views import FP8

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
    """Codes have 8 bits (e4m3 or int8, with float32 scales) or 4 (e2m1 with e4m3 scales, or int4
    with bfloat16 scales)."""
    group: int
    """This many consecutive inputs share a scale."""
    codes: Tensor
    """Each code has a byte, which is signed for integers. Kernels pack 4-bit codes in pairs."""
    scales: Tensor
    row_scales: Tensor
    """With integers these are all 1."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def is_integer(self) -> bool:
        return self.codes.dtype is torch.int8

    def dequantise(self) -> Tensor:
        if self.is_integer:
            values = self.codes.float()
        elif self.bits == 8:
            values = self.codes.view(FP8).float()
        else:
            values = _e2m1_values(self.codes.device)[self.codes.long()]
        scales = self.scales.float() * self.row_scales[:, None]
        return values * scales.repeat_interleave(self.group, 1)[:, : self.shape[1]]


Matrix = Tensor | Quantised


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Turns each byte of a row into two: its low 4 bits, and then its high 4 bits.

    A signed byte gives two signed numbers.
    """
    return torch.stack([packed << 4 >> 4, packed >> 4], 2).flatten(1)


def as_floats(matrix: Matrix) -> Tensor:
    return matrix.dequantise() if isinstance(matrix, Quantised) else matrix


def storage(matrix: Matrix) -> object:
    """Returns a key for how the matrix is stored. Matrices with equal keys can be stacked."""
    if isinstance(matrix, Quantised):
        return matrix.bits, matrix.group, matrix.is_integer
    return "floats"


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
