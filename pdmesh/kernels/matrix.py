"""A weight matrix, [out, in], as it comes from a checkpoint: in floats, or quantised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pdmesh.kv.views import FP8

E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


@dataclass(frozen=True)
class Quantised:
    """weight[o, i] is the value of codes[o, i], times scales[o, i // group] * row_scales[o]."""

    bits: int
    """8 for e4m3, with float32 scales, or 4 for e2m1, with e4m3 scales."""
    group: int
    codes: Tensor
    """A byte each. The kernels store 4-bit codes two to a byte."""
    scales: Tensor
    row_scales: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantise(self) -> Tensor:
        if self.bits == 8:
            values = self.codes.view(FP8).float()
        else:
            values = torch.tensor(E2M1, device=self.codes.device)[self.codes.long()]
        scales = self.scales.float() * self.row_scales[:, None]
        return values * scales.repeat_interleave(self.group, 1)[:, : self.shape[1]]


Matrix = Tensor | Quantised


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
