"""Multiplies rows by a stack of matrices, which it reads as they are stored.

A tile of quantised weights is widened in registers, so memory sees each weight once, in its
narrow form. For experts the rows are sorted by matrix, and `ends` says where each one's rows end.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from pdmesh.kernels.gpu.float_formats import decode_e2m1, decode_e4m3


class MatrixFormat(NamedTuple):
    """How a stack of matrices is stored. A kernel is compiled for each format."""

    num_matrices: int
    num_rows: int
    num_inputs: int
    is_gated: bool
    """A matrix then has the gate's rows followed by those of up, and half as many outputs."""
    bits: int
    """The size of a code, or zero for floats."""
    is_integer: bool
    group: int
    """This many consecutive inputs share a scale."""


@triton.jit
def _find_tile(
    ends: tl.tensor, num_matrices: tl.constexpr, MATRICES: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's matrix, its first row, and the end of that matrix's rows.

    The grid has enough tiles for any routing. One that is left over gets zeros.
    """
    matrices = tl.arange(0, MATRICES)
    exists = matrices < num_matrices
    stops = tl.load(ends + matrices, exists, 0)
    starts = tl.load(ends + matrices - 1, exists & (matrices > 0), 0)
    num_tiles = tl.cdiv(stops - starts, ROWS)
    tile_in_matrix = tl.program_id(1) - (tl.cumsum(num_tiles, 0) - num_tiles)
    is_own = (tile_in_matrix >= 0) & (tile_in_matrix < num_tiles)
    matrix = tl.sum(tl.where(is_own, matrices, 0), 0)
    first_row = tl.sum(tl.where(is_own, starts + tile_in_matrix * ROWS, 0), 0)
    return matrix, first_row, tl.sum(tl.where(is_own, stops, 0), 0)


@triton.jit
def _load_rows(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    return tl.load(matrix + rows[:, None] * width + columns[None, :], (columns < width)[None, :], 0)


@triton.jit
def _load_codes(
    codes: tl.tensor,
    rows: tl.tensor,
    first_input: tl.tensor,
    form: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns the values of a tile of codes, in float32."""
    if form.bits == 8:
        stored = _load_rows(codes, rows, first_input + tl.arange(0, INPUTS), form.num_inputs)
        values = stored.to(tl.float32) if form.is_integer else decode_e4m3(stored)
    else:
        columns = first_input // 2 + tl.arange(0, INPUTS // 2)
        pairs = _load_rows(codes, rows, columns, (form.num_inputs + 1) // 2)
        # Integers are stored in signed bytes, so a shift to the right extends their sign.
        stored = tl.interleave((pairs << 4) >> 4, pairs >> 4)
        values = stored.to(tl.float32) if form.is_integer else decode_e2m1(stored)
    return values


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first_input: tl.tensor,
    form: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of weights, before their row scales."""
    if form.bits == 0:
        weights = _load_rows(codes, rows, first_input + tl.arange(0, INPUTS), form.num_inputs)
    else:
        values = _load_codes(codes, rows, first_input, form, INPUTS)
        groups = (
            first_input + tl.arange(0, INPUTS // INPUTS_PER_SCALE) * INPUTS_PER_SCALE
        ) // form.group
        stored = _load_rows(scales, rows, groups, (form.num_inputs + form.group - 1) // form.group)
        factors = decode_e4m3(stored) if stored.dtype == tl.uint8 else stored.to(tl.float32)
        by_scale = tl.reshape(values, (OUTPUTS, INPUTS // INPUTS_PER_SCALE, INPUTS_PER_SCALE))
        weights = tl.reshape(by_scale * factors[:, :, None], (OUTPUTS, INPUTS))
    return weights


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    x: tl.tensor,
    source_rows: tl.tensor,
    ends: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int32,
    form: tl.constexpr,
    MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUTS_PER_SCALE: tl.constexpr,
) -> None:
    """Multiplies ROWS rows by OUTPUTS rows of one matrix.

    With `source_rows`, row i of `out` is computed from row source_rows[i] of `x`.
    """
    if ends is None:
        matrix = tl.program_id(1) * 0  # This zero has the type of the other branch's.
        first_row = tl.program_id(1) * ROWS
        end_row = num_rows
    else:
        matrix, first_row, end_row = _find_tile(ends, form.num_matrices, MATRICES, ROWS)
    if first_row >= end_row:
        return
    rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    is_live = rows < end_row
    x_rows = rows
    if source_rows is not None:
        x_rows = tl.load(source_rows + rows, is_live, 0).to(tl.int64)

    # In a gated tile, each row of the gate is followed by the same row of up.
    parts: tl.constexpr = 2 if form.is_gated else 1
    num_outputs: tl.constexpr = form.num_rows // parts
    places = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    in_matrix = tl.minimum(places // parts, num_outputs - 1) + places % parts * num_outputs
    weight_rows = matrix.to(tl.int64) * form.num_rows + in_matrix

    # The weights are the left operand, which is the one that Hopper can take from registers.
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for first_input in range(0, form.num_inputs, INPUTS):
        inputs = first_input + tl.arange(0, INPUTS)
        activations = tl.load(
            x + x_rows[None, :] * form.num_inputs + inputs[:, None],
            is_live[None, :] & (inputs < form.num_inputs)[:, None],
            0.0,
        )
        weights = _load_weights(
            codes, scales, weight_rows, first_input, form, OUTPUTS, INPUTS, INPUTS_PER_SCALE
        )
        sums = tl.dot(weights.to(activations.dtype), activations, sums, input_precision="ieee")
    if row_scales is not None:
        sums *= tl.load(row_scales + weight_rows)[:, None]
    if bias is not None:
        sums += tl.load(bias + weight_rows).to(tl.float32)[:, None]

    results = tl.trans(sums)
    if form.is_gated:
        gate, up = tl.split(tl.reshape(results, (ROWS, OUTPUTS // 2, 2)))
        results = gate * tl.sigmoid(gate) * up
    outputs = tl.program_id(0) * (OUTPUTS // parts) + tl.arange(0, OUTPUTS // parts)
    offsets = rows[:, None] * num_outputs + outputs[None, :]
    mask = is_live[:, None] & (outputs < num_outputs)[None, :]
    if residual is not None:
        results += tl.load(residual + offsets, mask).to(tl.float32)
    tl.store(out + offsets, results.to(out.dtype.element_ty), mask)
