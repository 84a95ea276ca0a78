"""Maps each layout to one logical view, so that N layouts cost N mappings.

An item is one layer's K or V in one page. Its view is [token block, token in block, head,
dim block, dim in block]. Merging the token axes and the dim axes gives [token, head, dim]; they
are kept apart because a vectorized layout has no single stride for either.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdmesh.kv.geometry import CacheGroup, Geometry, Layout


class Axes(NamedTuple):
    """A size or a stride for each axis of an item's view."""

    token_block: int
    token: int
    head: int
    dim_block: int
    dim: int


@dataclass(frozen=True)
class ItemView:
    """Where one layer's K or V lies in a page. Strides and offsets count elements."""

    shape: Axes
    strides: Axes

    def token_offsets(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the offset of each token's first element. Tokens count from the page's start."""
        blocks = tokens // self.shape.token
        within_block = tokens % self.shape.token
        return blocks * self.strides.token_block + within_block * self.strides.token

    def offsets(self, num_tokens: int, first_head: int, num_heads: int) -> NDArray[np.int64]:
        """Returns the offset of each element of the page's first tokens, as [token, head, dim]."""
        tokens = self.token_offsets(np.arange(num_tokens))
        heads = (first_head + np.arange(num_heads)) * self.strides.head
        head_dim = self.shape.dim_block * self.shape.dim
        blocks, within_block = np.divmod(np.arange(head_dim), self.shape.dim)
        dims = blocks * self.strides.dim_block + within_block * self.strides.dim
        return np.asarray(tokens[:, None, None] + heads[:, None] + dims)


# Each layout's function takes the tokens in a page, the heads, the dims of a head, the elements
# in a vector, and whether the item is K.
def _nhd(tokens: int, heads: int, dims: int, vector: int, is_key: bool) -> ItemView:
    """K and V are [token, head, dim]."""
    return ItemView(
        shape=Axes(1, tokens, heads, 1, dims),
        strides=Axes(tokens * heads * dims, heads * dims, dims, dims, 1),
    )


def _hnd(tokens: int, heads: int, dims: int, vector: int, is_key: bool) -> ItemView:
    """K and V are [head, token, dim]."""
    return ItemView(
        shape=Axes(1, tokens, heads, 1, dims),
        strides=Axes(tokens * dims, dims, tokens * dims, dims, 1),
    )


def _vectorized_5d(tokens: int, heads: int, dims: int, vector: int, is_key: bool) -> ItemView:
    """K is [head, dim block, token, dim], and V is [head, token block, dim, token]."""
    if is_key:
        return ItemView(
            shape=Axes(1, tokens, heads, dims // vector, vector),
            strides=Axes(tokens * vector, vector, tokens * dims, tokens * vector, 1),
        )
    return ItemView(
        shape=Axes(tokens // vector, vector, heads, 1, dims),
        strides=Axes(dims * vector, 1, tokens * dims, dims * vector, vector),
    )


_VIEWS: dict[Layout, Callable[[int, int, int, int, bool], ItemView]] = {
    Layout.NHD: _nhd,
    Layout.HND: _hnd,
    Layout.VECTORIZED_5D: _vectorized_5d,
}


def item_views(geometry: Geometry, group: CacheGroup) -> list[ItemView]:
    """Returns the view of K, and then that of V if the group stores V."""
    stored = geometry.for_group(group)
    view_of = _VIEWS[stored.layout]
    return [
        view_of(stored.page_size, group.num_heads, dims, stored.vector_len, item == 0)
        for item, dims in enumerate(group.stored_dims)
    ]
