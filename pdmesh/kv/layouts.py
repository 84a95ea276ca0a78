"""Maps each layout to one logical view, so that N layouts cost N mappings.

An item's view is [token block, token in block, head, dim block, dim in block]. Merging the
token axes and the dim axes gives [token, head, dim]; they are kept apart because a
vectorized layout has no single stride for either.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdmesh.kv.geometry import CacheGroup, Geometry, Layout

Axes = tuple[int, int, int, int, int]


@dataclass(frozen=True)
class ItemView:
    """One page of one layer's K or V. Strides count elements."""

    shape: Axes
    strides: Axes

    def token_offsets(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        return tokens // self.shape[1] * self.strides[0] + tokens % self.shape[1] * self.strides[1]

    def offsets(self, num_tokens: int, first_head: int, num_heads: int) -> NDArray[np.int64]:
        """Where each [token, head, dim] of the item's first tokens lies."""
        tokens = self.token_offsets(np.arange(num_tokens))
        heads = (first_head + np.arange(num_heads)) * self.strides[2]
        blocks, within = np.divmod(np.arange(self.shape[3] * self.shape[4]), self.shape[4])
        dims = blocks * self.strides[3] + within * self.strides[4]
        return np.asarray(tokens[:, None, None] + heads[:, None] + dims)


# Each takes S tokens, H heads, D dims, X elements in a vector, and whether the item is K.
def _nhd(s: int, h: int, d: int, x: int, is_key: bool) -> ItemView:
    return ItemView((1, s, h, 1, d), (s * h * d, h * d, d, d, 1))


def _hnd(s: int, h: int, d: int, x: int, is_key: bool) -> ItemView:
    return ItemView((1, s, h, 1, d), (s * d, d, s * d, d, 1))


def _vectorized_5d(s: int, h: int, d: int, x: int, is_key: bool) -> ItemView:
    if is_key:
        return ItemView((1, s, h, d // x, x), (s * x, x, s * d, s * x, 1))
    return ItemView((s // x, x, h, 1, d), (d * x, 1, s * d, d * x, x))


_VIEWS: dict[Layout, Callable[[int, int, int, int, bool], ItemView]] = {
    Layout.NHD: _nhd,
    Layout.HND: _hnd,
    Layout.VECTORIZED_5D: _vectorized_5d,
}


def item_views(geometry: Geometry, group: CacheGroup) -> list[ItemView]:
    """Of K, and of V where that is stored."""
    own = geometry.storing(group)
    return [
        _VIEWS[own.layout](own.page_size, group.num_heads, dim, own.vector_len, half == 0)
        for half, dim in enumerate(group.stored_dims)
    ]
