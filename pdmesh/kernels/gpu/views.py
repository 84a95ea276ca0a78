"""Finds an element in a logical view (see kv/layouts.py), so that no kernel names a layout."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class View(NamedTuple):
    """A kernel is compiled for each. Strides count elements."""

    page_size: int
    block_tokens: int
    width: int
    block_dims: int
    page_stride: int
    token_block_stride: int
    token_stride: int
    head_stride: int
    dim_block_stride: int
    dim_stride: int


def view_of(pages: Tensor) -> View:
    """Of [page, *item view]."""
    _, token_blocks, block_tokens, _, dim_blocks, block_dims = pages.shape
    sizes = token_blocks * block_tokens, block_tokens, dim_blocks * block_dims, block_dims
    return View(*sizes, *pages.stride())


def rows_as_pages(x: Tensor) -> Tensor:
    """[row, ..., head, dim] as pages of one token."""
    return x[..., None, None, :, None, :]


@triton.jit
def token_offsets(
    table: tl.tensor, tokens: tl.tensor, is_live: tl.tensor, head: tl.tensor, view: tl.constexpr
) -> tl.tensor:
    """Only live tokens' pages are looked up."""
    pages = tl.load(table + tokens // view.page_size, mask=is_live, other=0).to(tl.int64)
    place = tokens % view.page_size
    within = place // view.block_tokens * view.token_block_stride
    within += place % view.block_tokens * view.token_stride
    return pages * view.page_stride + within + head * view.head_stride


@triton.jit
def dim_offsets(dims: tl.tensor, view: tl.constexpr) -> tl.tensor:
    if view.block_dims == view.width:
        offsets = dims * view.dim_stride
    else:
        offsets = dims // view.block_dims * view.dim_block_stride
        offsets += dims % view.block_dims * view.dim_stride
    return offsets
