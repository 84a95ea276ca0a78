"""Rounds a matrix of floats to integers, as a model loads. Every machine gets the same result."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.matrix import Matrix, Quantised

INT8_GROUP = 64
INT4_GROUP = 32
"""This many consecutive inputs of a row share one scale."""
INT8_MAX = 127
INT4_MIN = -8
INT4_MAX = 7
PEAK_CODES = (-8.0, -7.5, -8.5, -7.0, -9.0, 7.0)
"""`to_int4` tries the scales that take a group's largest weight to each of these."""
FIXED_POINT = 256
"""The search rounds a group's largest weight to this, which keeps its sums exact in float32."""
ELEMENTS_AT_ONCE = 1 << 17
"""Weights are quantised in slices of this size, which stay in the CPU's cache."""
TINY = torch.finfo(torch.float32).tiny

RoundGroups = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Takes float32 [row, group, weight], and returns the codes and each group's scale."""


def quantise(weight: Matrix, weight_dtype: str) -> Matrix:
    """Applies the `weight_dtype` setting. A matrix that is already quantised stays as it is."""
    if weight_dtype == "auto" or isinstance(weight, Quantised):
        return weight
    return to_int8(weight) if weight_dtype == "int8" else to_int4(weight)


def for_vocabulary(weight_dtype: str) -> str:
    """Returns the type of the embedding and the LM head, which lose too much in 4 bits."""
    return "int8" if weight_dtype == "int4" else weight_dtype


def to_int8(weight: Tensor) -> Quantised:
    """Rounds symmetrically, with a scale for each group that maps its largest weight to 127."""
    return _round(weight, 8, INT8_GROUP, _round_to_int8)


def to_int4(weight: Tensor) -> Quantised:
    """Rounds to -8 … 7, with the scale for each group that leaves the least squared error.

    Each error counts in proportion to its weight's size, since the large weights matter most.
    """
    return _round(weight, 4, INT4_GROUP, _round_to_int4)


def _round(weight: Tensor, bits: int, group: int, round_groups: RoundGroups) -> Quantised:
    num_rows, num_inputs = weight.shape
    codes = torch.empty(weight.shape, dtype=torch.int8)
    scales = []
    rows_at_once = max(1, ELEMENTS_AT_ONCE // num_inputs)
    for start in range(0, num_rows, rows_at_once):
        rows = slice(start, start + rows_at_once)
        padded = functional.pad(weight[rows].float(), (0, -num_inputs % group))
        own_codes, own_scales = round_groups(torch.unflatten(padded, 1, (-1, group)))
        codes[rows] = own_codes.flatten(1)[:, :num_inputs]
        scales.append(own_scales[:, :, 0])
    return Quantised(bits, group, codes, torch.cat(scales), row_scales=torch.ones(num_rows))


def _round_to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(2, keepdim=True) / INT8_MAX).clamp(min=TINY)
    return (groups / scales).round_(), scales


def _round_to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The search sums only small integers, so its result doesn't depend on the order of a sum."""
    largest, smallest = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    peaks = torch.where(largest >= -smallest, largest, smallest)
    units = torch.where(peaks == 0, 1, peaks) / FIXED_POINT
    fixed = (groups / units).round_()
    importance = fixed.abs()
    best_fit = torch.zeros_like(units)
    best_step = torch.ones_like(units)
    for peak_code in PEAK_CODES:
        codes = (fixed * (peak_code / FIXED_POINT)).round_().clamp_(INT4_MIN, INT4_MAX)
        weighted = codes * importance
        overlap = (weighted * fixed).sum(2, keepdim=True)
        step = overlap / codes.mul_(weighted).sum(2, keepdim=True)  # The least-squares scale.
        fit = step * overlap  # The squared error falls by this much.
        is_better = fit > best_fit
        best_fit = torch.where(is_better, fit, best_fit)
        best_step = torch.where(is_better, step, best_step)
    scales = (best_step * units).bfloat16()
    codes = (groups / scales.float()).nan_to_num_().round_().clamp_(INT4_MIN, INT4_MAX)
    return codes, scales
