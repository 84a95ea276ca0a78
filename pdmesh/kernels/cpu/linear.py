"""Lays weights out for csrc/linear.h, and calls it."""

from array import array
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.cpu.arguments import DTYPE_CODES, FP4_CODE, INT8_CODE, NULL, address
from pdmesh.kernels.matrix import Matrix, Quantised
from pdmesh.kv.views import FP8

HALF_PANEL = 16
"""A panel has the weights of 32 output columns, in a low and a high half."""

Keep = Callable[[Tensor], Tensor]
"""Copies a tensor to contiguous memory that lasts for as long as the function itself."""


class _Quantisation(NamedTuple):
    """The `Quantisation` struct of csrc/quantised.h."""

    scales_address: int = NULL
    row_scales_address: int = NULL
    group: int = 0


class _PackedWeight(NamedTuple):
    panels: Tensor
    dtype_code: int
    quantisation: _Quantisation = _Quantisation()


def _as_panels(rows: Tensor, gated: bool) -> Tensor:
    """Views [out, in] as [panel, in, half, column], padded with zeros to whole panels.

    If `gated`, each low half is from the gate projection, and each high half from the up one.
    """
    if rows.dtype is FP8:
        rows = rows.view(torch.uint8)
    if gated:
        projections = _padded(torch.unflatten(rows, 0, (2, -1)), HALF_PANEL)
        panels = torch.unflatten(projections, 1, (-1, HALF_PANEL)).transpose(0, 1)
    else:
        panels = torch.unflatten(_padded(rows, 2 * HALF_PANEL), 0, (-1, 2, HALF_PANEL))
    return panels.permute(0, 3, 1, 2)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    """Adds rows of zeros to [..., out, in], until `out` is a multiple of `multiple`."""
    missing = -rows.shape[-2] % multiple
    return functional.pad(rows, (0, 0, 0, missing)) if missing else rows


def _pack_floats(weight: Tensor, gated: bool, keep: Keep) -> _PackedWeight:
    panels = _as_panels(weight, gated)
    if weight.dtype is torch.bfloat16:
        # The two halves are interleaved in memory, so that a shift and a mask widen them.
        return _PackedWeight(keep(panels.mT).mT, DTYPE_CODES[weight.dtype])
    return _PackedWeight(keep(panels), DTYPE_CODES[weight.dtype])


def _pack_quantised(weight: Quantised, gated: bool, keep: Keep) -> _PackedWeight:
    codes = _as_panels(weight.codes, gated)
    if codes.dtype is torch.int8:
        if weight.group % HALF_PANEL:
            raise ValueError(f"int8 groups must be multiples of {HALF_PANEL} long")
        dtype_code = INT8_CODE
    elif weight.bits == 4:
        codes = codes[:, :, 0] | codes[:, :, 1] << 4  # A byte has one column of each half.
        dtype_code = FP4_CODE
    else:
        dtype_code = DTYPE_CODES[FP8]
    scales = keep(_as_panels(weight.scales, gated))
    row_scales = keep(_as_panels(weight.row_scales[:, None], gated))
    quantisation = _Quantisation(scales.data_ptr(), row_scales.data_ptr(), weight.group)
    return _PackedWeight(keep(codes), dtype_code, quantisation)


class NativeLinear:
    """A linear layer with `depth` inputs and `columns` outputs, as csrc/linear.h calls them."""

    def __init__(
        self,
        module: ModuleType,
        keep: Keep,
        num_threads: int,
        weight: Matrix,
        bias: Tensor | None,
        gated: bool,
    ) -> None:
        self._module = module
        self._keep = keep  # Holding it keeps the memory of the bias and the scales alive.
        self._depth = weight.shape[1]
        self._columns = weight.shape[0] // 2 if gated else weight.shape[0]
        self.shape = (self._columns, self._depth)
        self._bias_address = NULL
        if bias is not None:
            self._bias_address = keep(_as_panels(bias.float()[:, None], gated)).data_ptr()
        if isinstance(weight, Quantised):
            packed = _pack_quantised(weight, gated, keep)
        else:
            packed = _pack_floats(weight, gated, keep)
        self._panels = packed.panels
        self._can_embed = not gated and packed.dtype_code not in (DTYPE_CODES[FP8], FP4_CODE)
        self._constant_fields = (
            self._depth,
            self._columns,
            packed.dtype_code,
            int(gated),
            num_threads,
            *packed.quantisation,
        )
        """The fields of `LinearArgs` after `rows`, which are the same in every call."""
        no_batch = (NULL, self._panels.data_ptr(), self._bias_address, NULL, NULL, 0)
        self.fields = array("q", [*no_batch, *self._constant_fields])
        """The layer's `LinearArgs`, with no input, residual, output or rows."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._columns))
        self._module.linear(
            address(x, rows, self._depth),
            self._panels.data_ptr(),
            self._bias_address,
            NULL if residual is None else address(residual, rows, self._columns),
            out.data_ptr(),
            rows,
            *self._constant_fields,
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        """Returns these rows of the weight, which must be in floats or in int8."""
        wanted = array("q", ids.tolist())
        in_range = not wanted or 0 <= min(wanted) <= max(wanted) < self._columns
        if not (self._can_embed and in_range):
            raise ValueError("the weight has no such rows to give")
        out = torch.empty((len(wanted), self._depth))
        self._module.embed(
            self.fields.buffer_info()[0], wanted.buffer_info()[0], out.data_ptr(), len(wanted)
        )
        return out
