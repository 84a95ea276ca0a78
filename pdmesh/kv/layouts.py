"""Maps each layout to one logical view, so that N layouts cost N mappings.

The view is [page, token block, token in block, head, dim block, dim in block]. Merging the
token axes and the dim axes gives [page, token, head, dim]; they are kept apart because a
vectorized layout can't be merged without a copy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdmesh.kv.geometry import Layout


@dataclass(frozen=True)
class ItemShape:
    """One page of one layer's K or V."""

    tokens: int
    heads: int
    dims: int
    vector: int
    is_key: bool


def _nhd(items: Tensor, s: ItemShape) -> Tensor:
    return torch.unflatten(items, 1, (1, s.tokens, s.heads, 1, s.dims))


def _hnd(items: Tensor, s: ItemShape) -> Tensor:
    return torch.unflatten(items, 1, (s.heads, 1, s.tokens, 1, s.dims)).permute(0, 2, 3, 1, 4, 5)


def _vectorized_5d(items: Tensor, s: ItemShape) -> Tensor:
    if s.is_key:
        stored = (s.heads, s.dims // s.vector, 1, s.tokens, s.vector)
        return torch.unflatten(items, 1, stored).permute(0, 3, 4, 1, 2, 5)
    stored = (s.heads, s.tokens // s.vector, 1, s.dims, s.vector)
    return torch.unflatten(items, 1, stored).permute(0, 2, 5, 1, 3, 4)


_VIEWS: dict[Layout, Callable[[Tensor, ItemShape], Tensor]] = {
    Layout.NHD: _nhd,
    Layout.HND: _hnd,
    Layout.VECTORIZED_5D: _vectorized_5d,
}


def logical_view(layout: Layout, items: Tensor, shape: ItemShape) -> Tensor:
    """The view of `items`, which is [page, element]."""
    return _VIEWS[layout](items, shape)


def read_tokens(view: Tensor, pages: Tensor, num_tokens: int) -> Tensor:
    """A sequence's first tokens as [token, head, dim]."""
    return view[pages].flatten(0, 2).flatten(2)[:num_tokens]


def write_tokens(view: Tensor, pages: Tensor, offsets: Tensor, values: Tensor) -> None:
    """Stores values[i], which is [head, dim], as token offsets[i] of page pages[i]."""
    block_tokens = view.shape[2]
    blocked = torch.unflatten(values, 2, view.shape[4:]).to(view.dtype)
    view[pages, offsets // block_tokens, offsets % block_tokens] = blocked
