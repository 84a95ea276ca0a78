"""Finds an element in a logical view (see kv/layouts.py), so that no kernel names a layout."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

HEAD_AXIS = 3
"""The axis of the heads in one layer's [page, *item view]."""


class PagedView(NamedTuple):
    """The sizes and strides of one layer's K or V, in elements. A kernel is compiled for each."""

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


def view_of(pages: Tensor) -> PagedView:
    """Describes a tensor of [page, *item view]."""
    _, token_blocks, block_tokens, _, dim_blocks, block_dims = pages.shape
    page_size = token_blocks * block_tokens
    width = dim_blocks * block_dims
    return PagedView(page_size, block_tokens, width, block_dims, *pages.stride())


def rows_as_pages(x: Tensor) -> Tensor:
    """Views [row, ..., head, dim] as pages of one token."""
    return x[..., None, None, :, None, :]


@triton.jit
def token_offsets(
    page_table: tl.tensor,
    tokens: tl.tensor,
    is_live: tl.tensor,
    head: tl.tensor,
    view: tl.constexpr,
) -> tl.tensor:
    """Returns the offset of this head of each token. Only live tokens' pages are looked up."""
    pages = tl.load(page_table + tokens // view.page_size, mask=is_live, other=0).to(tl.int64)
    token_in_page = tokens % view.page_size
    within = token_in_page // view.block_tokens * view.token_block_stride
    within += token_in_page % view.block_tokens * view.token_stride
    return pages * view.page_stride + within + head * view.head_stride


@triton.jit
def dim_offsets(dims: tl.tensor, view: tl.constexpr) -> tl.tensor:
    """Returns the offset of each dim from the start of its token's head."""
    if view.block_dims == view.width:
        offsets = dims * view.dim_stride
    else:
        offsets = dims // view.block_dims * view.dim_block_stride
        offsets += dims % view.block_dims * view.dim_stride
    return offsets
