"""Turns tensors into the bare addresses that the native kernels take.

The kernels check nothing, so every shape and stride that they assume is checked here.
"""

import struct
from array import array
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from pdmesh.kv.views import FP8, Slab

# These are the values of `Dtype` in csrc/simd.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, FP8: 3}
FP4_CODE = 4
INTEGER_CODES = {8: 5, 4: 6}
"""The codes of integer weights, by their bits."""

NULL = 0
"""The address of an argument that is left out."""


def address(x: Tensor, *shape: int) -> int:
    """Returns the address of a contiguous float32 tensor of this shape."""
    if x.shape != shape or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 {shape}, found {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


def checked(x: Tensor, *shape: int) -> Tensor:
    """Returns a tensor that must be contiguous float32 of this shape."""
    address(x, *shape)
    return x


def rows_address(x: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """Returns the address of a [row, head, dim] tensor, of which each row is contiguous."""
    dense = x.stride(2) == 1 and (shape[1] == 1 or x.stride(1) == shape[2])
    if x.shape != shape or x.dtype is not dtype or not dense:
        raise ValueError(f"expected dense {dtype} rows {shape}, found {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


Fields: TypeAlias = "tuple[int | float | Tensor | Struct | Fields | None, ...]"


class Struct:
    """A C struct or array of 8-byte fields at `address`, which keeps alive all that it points to.

    A float is a double, and a tuple is its own fields in turn. A tensor, a Struct or None is a
    pointer.
    """

    def __init__(self, *fields: "int | float | Tensor | Struct | Fields | None") -> None:
        self._fields = fields
        self._words = array("q")
        self._append(fields)
        self.address: int = self._words.buffer_info()[0]

    def _append(self, fields: Fields) -> None:
        for field in fields:
            if isinstance(field, tuple):
                self._append(field)
            elif isinstance(field, float):
                self._words.frombytes(struct.pack("d", field))
            elif isinstance(field, Struct):
                self._words.append(field.address)
            elif isinstance(field, Tensor):
                self._words.append(field.data_ptr())
            else:
                self._words.append(NULL if field is None else field)


def _cache_view_fields(view: Tensor, shape: Sequence[int], strides: Sequence[int]) -> "array[int]":
    """Lays out the `CacheView` struct of csrc/cache.h, for pages that start where `view` does."""
    return array("q", [view.data_ptr(), DTYPE_CODES[view.dtype], *shape, *strides])


class CacheView:
    """One layer's K or V pages, as the `CacheView` struct of csrc/cache.h at `address`."""

    def __init__(self, view: Tensor) -> None:
        self._fields = _cache_view_fields(view, view.shape, view.stride())
        self.address = self._fields.buffer_info()[0]
        self.dtype = view.dtype
        num_pages, token_blocks, block_tokens, heads, dim_blocks, block_dims = view.shape
        self.num_pages = num_pages
        self.page_size = token_blocks * block_tokens
        self.heads = heads
        self.width = dim_blocks * block_dims


class SlabArguments:
    """A slab, as the `Slab` struct of csrc/copy.h. It owns the memory that `fields` points to."""

    def __init__(self, slab: Slab) -> None:
        # Indexing the view for its first layer would cost more than all the rest.
        view = slab.view
        num_pages, num_layers, *item_shape = view.shape
        page_stride, layer_stride, *item_strides = view.stride()
        token_blocks, block_tokens, heads, dim_blocks, block_dims = item_shape
        pages = array("q", slab.pages)
        fits = 0 <= slab.first_token <= len(pages) * token_blocks * block_tokens - slab.num_tokens
        if not (fits and 0 <= min(pages) <= max(pages) < num_pages):
            raise ValueError("the tokens are not in this cache")
        self._first_layer = _cache_view_fields(
            view, [num_pages, *item_shape], [page_stride, *item_strides]
        )
        self._pages = pages
        self.shape = (num_layers, slab.num_tokens, heads, dim_blocks * block_dims)
        """The numbers of layers, tokens, heads and dims."""
        first_layer_address = self._first_layer.buffer_info()[0]
        self.fields = (first_layer_address, pages.buffer_info()[0], layer_stride, slab.first_token)
