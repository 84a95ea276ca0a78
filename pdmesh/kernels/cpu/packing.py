"""Lays a layer's matrices out in the panels that the products of csrc/linear.h read."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.cpu.arguments import DTYPE_CODES, FP4_CODE, INTEGER_CODES, NULL
from pdmesh.kernels.cpu.precision import Product
from pdmesh.kernels.matrix import Quantised
from pdmesh.kernels.quantise import INT4_GROUP, INT8_GROUP
from pdmesh.kv.views import FP8

PANEL = 32
HALF_PANEL = PANEL // 2
"""A panel has the weights of 32 output columns, in a low and a high half."""
BLOCK_INPUTS = 64
"""This many inputs share a scale when they are rounded to int8."""
WORD_BYTES = 4

Allocate = Callable[[int], Tensor]
"""Returns this many bytes of memory."""


class Packed(NamedTuple):
    panels: Tensor
    dtype_code: int
    scales: Tensor | None = None
    row_scales: Tensor | None = None
    group: int = 0


class Packer:
    """Copies one layer's matrices, each [out, in], to [panel, in, half, column].

    Panels are padded with zeros. A gated layer has two `projections`: each low half is from the
    gate, and each high half from up.
    """

    def __init__(self, module: ModuleType, allocate: Allocate, num_threads: int) -> None:
        self._module = module
        self._allocate = allocate
        self._num_threads = num_threads

    def pack(self, projections: Sequence[Tensor], makes_pairs: bool = False) -> Tensor:
        panels = self._allocate(_num_packed(projections) * projections[0].element_size())
        self._pack_into(panels, projections, makes_pairs)
        return panels

    def pack_floats(self, projections: Sequence[Tensor], product: Product) -> Packed:
        dtype = torch.promote_types(projections[0].dtype, projections[-1].dtype)
        if product is not Product.IN_FLOAT32:
            dtype = torch.bfloat16
        floats = [each.to(dtype) for each in projections]
        if product is Product.IN_BFLOAT16_PAIRS:
            return Packed(self.pack(list(map(_as_words, floats)), True), DTYPE_CODES[dtype])
        return Packed(self.pack(floats), DTYPE_CODES[dtype])

    def pack_quantised(self, projections: Sequence[Quantised], product: Product) -> Packed:
        first = projections[0]
        if first.is_integer and first.group != (INT8_GROUP if first.bits == 8 else INT4_GROUP):
            raise ValueError(f"int{first.bits} weights can't have groups of {first.group}")
        dtype_code = DTYPE_CODES[FP8] if first.bits == 8 else FP4_CODE
        if first.is_integer:
            dtype_code = INTEGER_CODES[first.bits]
        if product in (Product.IN_INT8, Product.IN_INT8_DIRECTLY):
            return Packed(self.pack(list(map(_as_blocks, projections))), dtype_code)
        scales = self.pack([each.scales for each in projections])
        row_scales = self.pack([each.row_scales[:, None] for each in projections])
        codes = [each.codes for each in projections]
        panels = self._pack_nibbles(codes) if first.bits == 4 else self.pack(codes)
        return Packed(panels, dtype_code, scales, row_scales, first.group)

    def _pack_nibbles(self, codes: Sequence[Tensor]) -> Tensor:
        """A byte has one column of each half."""
        halves = torch.empty(_num_packed(codes), dtype=torch.uint8).view(-1, 2, HALF_PANEL)
        self._pack_into(halves, codes)
        panels = self._allocate(halves.numel() // 2).view(-1, HALF_PANEL)
        return torch.bitwise_or(halves[:, 0] & 0xF, halves[:, 1] << 4, out=panels)

    def _pack_into(
        self, panels: Tensor, projections: Sequence[Tensor], makes_pairs: bool = False
    ) -> None:
        if len({each.stride() for each in projections}) > 1:
            projections = [each.contiguous() for each in projections]
        first, last = projections[0], projections[-1]
        are_alike = (first.shape, first.dtype) == (last.shape, last.dtype)
        if not (are_alike and first.is_cpu and last.is_cpu and first.element_size() <= WORD_BYTES):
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
            int(makes_pairs),
            self._num_threads,
        )


def _num_packed(projections: Sequence[Tensor]) -> int:
    """Returns the number of elements in the panels."""
    rows, depth = projections[0].shape
    return -(-rows * len(projections) // PANEL) * PANEL * depth


def _padded(x: Tensor, multiple: int) -> Tensor:
    """Returns the matrix with zeros that bring its columns to a multiple."""
    missing = -x.shape[1] % multiple
    return functional.pad(x, (0, missing)) if missing else x


def _as_words(x: Tensor) -> Tensor:
    """Returns each row as 32-bit words."""
    per_word = WORD_BYTES // x.element_size()
    flat = _padded(x, per_word).reshape(-1).contiguous()
    if flat.storage_offset() % per_word:
        flat = flat.clone()
    return flat.view(torch.int32).view(len(x), -1)


def _as_blocks(weight: Quantised) -> Tensor:
    """Returns each row as the words of its blocks, which csrc/integer_product.h describes."""
    offset = 1 << (weight.bits - 1)
    codes = _padded(weight.codes, BLOCK_INPUTS).view(torch.uint8) + offset
    if weight.bits == 4:
        quads = codes.reshape(len(codes), -1, 2, WORD_BYTES)
        codes = (quads[:, :, 0] | quads[:, :, 1] << 4).flatten(1)
    scales = _as_words(weight.scales)[:, :, None]
    return torch.cat([_as_words(codes).view(*scales.shape[:2], -1), scales], 2).flatten(1)
