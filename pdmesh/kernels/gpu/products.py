"""Holds matrices in the form that product_kernels.py reads, and chooses its tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pdmesh.kernels.gpu.launch import Launch
from pdmesh.kernels.gpu.product_kernels import MatrixFormat, multiply
from pdmesh.kernels.matrix import Quantised
from pdmesh.kernels.reference.linear import TorchLinear
from pdmesh.kv.views import FP8

MIN_TILE_INPUTS = 32


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    num_warps: int


TILES = (Tile(16, 32, 256, 4), Tile(64, 64, 128, 4), Tile(128, 128, 64, 8))
"""A product of few rows is bound by memory, and gets many narrow tiles to fill the GPU."""


def tiles_for(dtype: torch.dtype) -> Sequence[Tile]:
    """float32 products don't use tensor cores, so they get only the smallest tile."""
    return TILES[:1] if dtype is torch.float32 else TILES


def choose_tile(rows_per_matrix: int, dtype: torch.dtype) -> Tile:
    *smaller, largest = tiles_for(dtype)
    return next((tile for tile in smaller if rows_per_matrix <= tile.rows), largest)


class SortedRows(NamedTuple):
    """Rows in the order of the matrices that multiply them."""

    capacity: int
    """There is room for this many. Those past the last matrix's end are never computed."""
    ends: Tensor
    sources: Tensor | None = None
    """The input row that each sorted row comes from, or None if the input is already sorted."""


class _Tensors(NamedTuple):
    codes: Tensor
    scales: Tensor | None
    row_scales: Tensor | None
    bias: Tensor | None


def _tensors_of(layer: TorchLinear) -> _Tensors:
    weight = layer.weight
    if isinstance(weight, Tensor):
        return _Tensors(weight, None, None, layer.bias)
    scales = weight.scales.view(torch.uint8) if weight.scales.dtype is FP8 else weight.scales
    return _Tensors(weight.codes, scales, weight.row_scales, layer.bias)


def _format_of(layer: TorchLinear, num_matrices: int) -> MatrixFormat:
    num_rows, num_inputs = layer.shape
    shape = num_matrices, num_rows, num_inputs, layer.is_gated
    weight = layer.weight
    if isinstance(weight, Quantised):
        return MatrixFormat(*shape, weight.bits, weight.is_integer, weight.group)
    return MatrixFormat(*shape, bits=0, is_integer=False, group=num_inputs)


@dataclass(frozen=True)
class MatrixStack:
    form: MatrixFormat
    tensors: _Tensors
    """Each has the rows of one matrix after those of another."""

    @classmethod
    def of(cls, layers: Sequence[TorchLinear]) -> Self:
        """Copies the layers' weights together, unless there is only one."""
        forms = {_format_of(layer, len(layers)) for layer in layers}
        if len(forms) > 1:
            raise ValueError("they are not quantised alike")
        if len(layers) == 1:
            return cls(forms.pop(), _tensors_of(layers[0]))
        by_field = zip(*map(_tensors_of, layers), strict=True)
        joined = (None if parts[0] is None else torch.cat(parts) for parts in by_field)
        return cls(forms.pop(), _Tensors._make(joined))

    def multiply(
        self,
        launch: Launch,
        x: Tensor,
        tile: Tile,
        sorted_rows: SortedRows | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Takes [row, input]. A stack of several matrices needs `sorted_rows`."""
        form = self.form
        num_rows, ends, sources = sorted_rows or (len(x), None, None)
        num_outputs = form.num_rows // 2 if form.is_gated else form.num_rows
        out = x.new_empty((num_rows, num_outputs))
        if x.shape[1] != form.num_inputs or (residual is not None and residual.shape != out.shape):
            raise ValueError(f"can't multiply {tuple(x.shape)} by {form}")
        # Each matrix's rows start a new tile, so every further matrix can add one.
        row_tiles = min(num_rows, cdiv(num_rows, tile.rows) + form.num_matrices - 1)
        inputs = min(tile.inputs, max(MIN_TILE_INPUTS, next_power_of_2(form.num_inputs)))
        has_one_scale = form.group >= form.num_inputs
        launch(
            multiply,
            (cdiv(form.num_rows, tile.outputs), row_tiles),
            x.contiguous(),
            sources,
            ends,
            *self.tensors,
            None if residual is None else residual.contiguous(),
            out,
            num_rows,
            form,
            MATRICES=next_power_of_2(form.num_matrices),
            ROWS=tile.rows,
            OUTPUTS=tile.outputs,
            INPUTS=inputs,
            INPUTS_PER_SCALE=inputs if has_one_scale else math.gcd(form.group, inputs),
            num_warps=tile.num_warps,
        )
        return out
