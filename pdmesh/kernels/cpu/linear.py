"""Lays weights out for csrc/linear.h, and calls it."""

import math
from array import array
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from pdmesh.kernels.cpu.arguments import DTYPE_CODES, FP4_CODE, INT8_CODE, NULL, address
from pdmesh.kernels.matrix import Matrix, Quantised, as_floats, storage
from pdmesh.kv.views import FP8

PANEL = 32
HALF_PANEL = PANEL // 2
"""A panel has the weights of 32 output columns, in a low and a high half."""

Allocate = Callable[[int], Tensor]
"""Returns this many bytes of memory."""


class _Quantisation(NamedTuple):
    """The `Quantisation` struct of csrc/quantised.h."""

    scales_address: int = NULL
    row_scales_address: int = NULL
    group: int = 0


class _PackedWeight(NamedTuple):
    panels_address: int
    dtype_code: int
    quantisation: _Quantisation = _Quantisation()


class _Packer:
    """Copies one layer's matrices, each [out, in], to [panel, in, half, column].

    Panels are padded with zeros. A gated layer has two `projections`: each low half is from the
    gate, and each high half from up.
    """

    def __init__(self, module: ModuleType, allocate: Allocate, num_threads: int) -> None:
        self._module = module
        self._allocate = allocate
        self._num_threads = num_threads
        self._kept: list[Tensor] = []
        """The addresses that the packer has returned are valid for as long as it holds these."""

    def pack(self, projections: Sequence[Tensor]) -> int:
        panels = self._keep(_num_packed(projections) * projections[0].element_size())
        self._pack_into(panels, projections)
        return panels.data_ptr()

    def pack_weights(self, projections: Sequence[Matrix]) -> _PackedWeight:
        if len(set(map(storage, projections))) > 1:
            raise ValueError("the projections are not quantised alike")
        quantised = [each for each in projections if isinstance(each, Quantised)]
        if not quantised:
            floats = list(map(as_floats, projections))
            dtype = torch.promote_types(floats[0].dtype, floats[-1].dtype)
            return _PackedWeight(self.pack([each.to(dtype) for each in floats]), DTYPE_CODES[dtype])
        first = quantised[0]
        is_int8 = first.codes.dtype is torch.int8
        if is_int8 and first.group % HALF_PANEL:
            raise ValueError(f"int8 groups must be multiples of {HALF_PANEL} long")
        quantisation = _Quantisation(
            self.pack([each.scales for each in quantised]),
            self.pack([each.row_scales[:, None] for each in quantised]),
            first.group,
        )
        codes = [each.codes for each in quantised]
        if first.bits == 4:
            return _PackedWeight(self._pack_nibbles(codes), FP4_CODE, quantisation)
        dtype_code = INT8_CODE if is_int8 else DTYPE_CODES[FP8]
        return _PackedWeight(self.pack(codes), dtype_code, quantisation)

    def _pack_nibbles(self, codes: Sequence[Tensor]) -> int:
        """A byte has one column of each half."""
        halves = torch.empty(_num_packed(codes), dtype=torch.uint8).view(-1, 2, HALF_PANEL)
        self._pack_into(halves, codes)
        panels = self._keep(halves.numel() // 2).view(-1, HALF_PANEL)
        torch.bitwise_or(halves[:, 0], halves[:, 1] << 4, out=panels)
        return panels.data_ptr()

    def _keep(self, num_bytes: int) -> Tensor:
        self._kept.append(self._allocate(num_bytes))
        return self._kept[-1]

    def _pack_into(self, panels: Tensor, projections: Sequence[Tensor]) -> None:
        if len({each.stride() for each in projections}) > 1:
            projections = [each.contiguous() for each in projections]
        first, last = projections[0], projections[-1]
        are_alike = (first.shape, first.dtype) == (last.shape, last.dtype)
        if not (are_alike and first.is_cpu and last.is_cpu and first.element_size() <= 4):
            raise ValueError(f"can't pack {[(each.dtype, each.shape) for each in projections]}")
        # bfloat16 halves are interleaved in memory, so that a shift and a mask widen them.
        is_interleaved = first.dtype is torch.bfloat16
        self._module.pack(
            first.data_ptr(),
            last.data_ptr() if len(projections) == 2 else NULL,
            panels.data_ptr(),
            *first.shape,
            *first.stride(),
            first.element_size(),
            int(is_interleaved),
            self._num_threads,
        )


def _num_packed(projections: Sequence[Tensor]) -> int:
    """Returns the number of elements in the panels."""
    rows, depth = projections[0].shape
    return -(-rows * len(projections) // PANEL) * PANEL * depth


class NativeLinear:
    """A linear layer with `depth` inputs and `columns` outputs, as csrc/linear.h calls them."""

    def __init__(
        self,
        module: ModuleType,
        allocate: Allocate,
        num_threads: int,
        projections: Sequence[Matrix],
        bias: Tensor | None,
    ) -> None:
        """`projections` is one weight, or those of the gate and of up."""
        gated = len(projections) == 2
        self._module = module
        self._packer = _Packer(module, allocate, num_threads)
        self._columns, self._depth = projections[0].shape
        self.shape = (self._columns, self._depth)
        self._bias_address = NULL
        if bias is not None:
            self._bias_address = self._packer.pack(bias.float()[:, None].chunk(len(projections)))
        packed = self._packer.pack_weights(projections)
        self._panels_address = packed.panels_address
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
        no_batch = (NULL, self._panels_address, self._bias_address, NULL, NULL, 0)
        self.fields = array("q", [*no_batch, *self._constant_fields])
        """The layer's `LinearArgs`, with no input, residual, output or rows."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        *leading, _ = x.shape
        out = x.new_empty((*leading, self._columns))
        self._module.linear(
            address(x, *leading, self._depth),
            self._panels_address,
            self._bias_address,
            NULL if residual is None else address(residual, *leading, self._columns),
            out.data_ptr(),
            math.prod(leading),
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
