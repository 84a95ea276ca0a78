"""Lays weights out for csrc/linear.h, and calls it."""

from array import array
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.matrix import Matrix, Quantised
from pdmesh.kernels.native_args import DTYPE_CODES, FP4_CODE, INT8_CODE, address
from pdmesh.kv.views import FP8

HALF_PANEL = 16


def _panels(rows: Tensor, gated: bool) -> Tensor:
    """[out, in] as [panel, half, column, in], padded with zeros."""
    halves = torch.unflatten(rows, 0, (2 if gated else 1, -1))
    if missing := -halves.shape[1] % (HALF_PANEL if gated else 2 * HALF_PANEL):
        halves = functional.pad(halves, (0, 0, 0, missing))
    if gated:
        return torch.unflatten(halves, 1, (-1, HALF_PANEL)).transpose(0, 1)
    return torch.unflatten(halves[0], 0, (-1, 2, HALF_PANEL))


class NativeLinear:
    def __init__(
        self,
        module: ModuleType,
        keep: Callable[[Tensor], Tensor],
        num_threads: int,
        weight: Matrix,
        bias: Tensor | None,
        gated: bool,
    ) -> None:
        """`keep` copies a tensor to contiguous memory that lasts for as long as `keep` does."""

        def by_input(rows: Tensor) -> Tensor:
            return _panels(rows.view(torch.uint8) if rows.dtype is FP8 else rows, gated).permute(
                0, 3, 1, 2
            )

        self._module = module
        self._keep = keep
        self._depth = weight.shape[1]
        self._columns = weight.shape[0] // (2 if gated else 1)
        self._bias = 0 if bias is None else keep(by_input(bias.float()[:, None])).data_ptr()
        quantisation = 0, 0, 0
        if isinstance(weight, Quantised):
            codes, dtype = by_input(weight.codes), DTYPE_CODES[FP8]
            if codes.dtype is torch.int8:
                if weight.group % HALF_PANEL:
                    raise ValueError(f"int8 groups must be multiples of {HALF_PANEL} long")
                dtype = INT8_CODE
            elif weight.bits == 4:
                codes, dtype = codes[:, :, 0] | codes[:, :, 1] << 4, FP4_CODE
            scales = keep(by_input(weight.scales))
            row_scales = keep(by_input(weight.row_scales[:, None]))
            self._panels = keep(codes)
            quantisation = scales.data_ptr(), row_scales.data_ptr(), weight.group
        elif weight.dtype is torch.bfloat16:  # Its halves are interleaved.
            self._panels, dtype = keep(by_input(weight).mT).mT, DTYPE_CODES[weight.dtype]
        else:
            self._panels, dtype = keep(by_input(weight)), DTYPE_CODES[weight.dtype]
        self._fixed = self._depth, self._columns, dtype, int(gated), num_threads, *quantisation
        self.shape = self._columns, self._depth
        self._is_table = not gated and dtype not in (DTYPE_CODES[FP8], FP4_CODE)
        self.fields = array("q", [0, self._panels.data_ptr(), self._bias, 0, 0, 0, *self._fixed])
        """Its LinearArgs, without a batch."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty((rows, self._columns))
        self._module.linear(
            address(x, rows, self._depth),
            self._panels.data_ptr(),
            self._bias,
            0 if residual is None else address(residual, rows, self._columns),
            out.data_ptr(),
            rows,
            *self._fixed,
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        """Of a weight in floats or in int8."""
        wanted = array("q", ids.tolist())
        if not self._is_table or (wanted and not 0 <= min(wanted) <= max(wanted) < self._columns):
            raise ValueError("the weight has no such rows to give")
        out = torch.empty((len(wanted), self._depth))
        self._module.embed(
            self.fields.buffer_info()[0], wanted.buffer_info()[0], out.data_ptr(), len(wanted)
        )
        return out
