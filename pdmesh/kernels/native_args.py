"""The native kernels take bare addresses. These check each shape and stride that they assume."""

from array import array

import torch
from torch import Tensor

from pdmesh.kv.views import FP8, Slab

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, FP8: 3}
FP4_CODE = 4
INT8_CODE = 5


def address(x: Tensor, *shape: int) -> int:
    """Address of a contiguous float32 tensor of this shape."""
    if x.shape != shape or x.dtype is not torch.float32 or not x.is_contiguous():
        raise ValueError(f"expected contiguous float32 {shape}, found {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


def rows_address(x: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """Address of [row, head, dim], in which only the rows may lie apart."""
    dense = x.stride(2) == 1 and (shape[1] == 1 or x.stride(1) == shape[2])
    if x.shape != shape or x.dtype is not dtype or not dense:
        raise ValueError(f"expected dense {dtype} rows {shape}, found {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


class CacheView:
    """A logical view of the cache, as csrc/cache.h describes one."""

    def __init__(self, view: Tensor) -> None:
        self._fields = array(
            "q", [view.data_ptr(), DTYPE_CODES[view.dtype], *view.shape, *view.stride()]
        )
        self.address = self._fields.buffer_info()[0]
        self.dtype = view.dtype
        self.num_pages = view.shape[0]
        self.page_size = view.shape[1] * view.shape[2]
        self.heads = view.shape[3]
        self.width = view.shape[4] * view.shape[5]


class SlabArguments:
    """A slab, as csrc/copy.h describes one."""

    def __init__(self, slab: Slab) -> None:
        self._view = view = CacheView(slab.view[:, 0])
        self._pages = pages = array("q", slab.pages)
        fits = 0 <= slab.first_token <= len(pages) * view.page_size - slab.num_tokens
        if not (fits and 0 <= min(pages) <= max(pages) < view.num_pages):
            raise ValueError("the tokens are not in this cache")
        self.shape = slab.view.shape[1], slab.num_tokens, view.heads, view.width
        self.fields = view.address, pages.buffer_info()[0], slab.view.stride(1), slab.first_token
