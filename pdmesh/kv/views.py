"""Reads and writes tokens through logical views (see layouts.py), in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype
from pdmesh.kv.layouts import item_views

FP8 = torch.float8_e4m3fn
TORCH_DTYPES = {
    KvDtype.FLOAT32: torch.float32,
    KvDtype.BFLOAT16: torch.bfloat16,
    KvDtype.FLOAT16: torch.float16,
    KvDtype.FP8_E4M3: FP8,
}


def group_views(memory: Tensor, geometry: Geometry, group: CacheGroup) -> list[Tensor]:
    """K and V in `memory`, which is whole pages of bytes, as [page, layer, *item view]."""
    item_bytes = [geometry.item_bytes(group, dim) for dim in group.stored_dims]
    # These fail unless the derived lengths fit the real tensor.
    halves = memory.view(-1, group.num_layers, sum(item_bytes)).split_with_sizes(item_bytes, 2)
    views = []
    for half, item in zip(halves, item_views(geometry, group), strict=True):
        typed = half.view(TORCH_DTYPES[geometry.storing(group).dtype])
        shape, strides = (*typed.shape[:2], *item.shape), (*typed.stride()[:2], *item.strides)
        views.append(typed.as_strided(shape, strides))
    return views


def convert(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    """`x` in another type. An fp8 element stands for its value times `scale`."""
    if x.dtype is dtype:
        return x
    if x.dtype is FP8:
        return (x.float() * scale).to(dtype)
    if dtype is FP8:
        largest = torch.finfo(FP8).max
        return (x.float() / scale).clamp(-largest, largest).to(FP8)
    return x.to(dtype)


def _indexable(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype is FP8 else x


def read_tokens(view: Tensor, pages: Tensor, num_tokens: int) -> Tensor:
    """A sequence's first tokens in one layer's view, as [token, head, dim]."""
    return _indexable(view)[pages].flatten(0, 2).flatten(2)[:num_tokens].view(view.dtype)


def write_tokens(view: Tensor, pages: Tensor, offsets: Tensor, values: Tensor) -> None:
    """Stores values[i], which is [head, dim], as token offsets[i] of page pages[i]."""
    block_tokens = view.shape[2]
    blocked = torch.unflatten(_indexable(values), 2, view.shape[4:])
    _indexable(view)[pages, offsets // block_tokens, offsets % block_tokens] = blocked


@dataclass(frozen=True)
class Slab:
    """Consecutive tokens of some heads, in every layer of a group's K or V."""

    view: Tensor
    """[page, layer, *item view], with only those heads."""
    pages: Sequence[int]
    first_token: int
    """Within the first page."""
    num_tokens: int

    def read(self) -> Tensor:
        """As [layer, token, head, dim]."""
        paged = _indexable(self.view)[torch.tensor(self.pages)].transpose(0, 1)
        tokens = paged.flatten(1, 3).flatten(3).narrow(1, self.first_token, self.num_tokens)
        return tokens.view(self.view.dtype)

    def write(self, values: Tensor) -> None:
        """Stores [layer, token, head, dim]."""
        view, block_tokens = _indexable(self.view), self.view.shape[3]
        page_size = view.shape[2] * block_tokens
        at = torch.arange(self.first_token, self.first_token + self.num_tokens)
        pages, offsets = torch.tensor(self.pages)[at // page_size], at % page_size
        blocked = torch.unflatten(_indexable(values), 3, view.shape[5:]).transpose(0, 1)
        view[pages, :, offsets // block_tokens, offsets % block_tokens] = blocked


class Copy(NamedTuple):
    source: Slab
    destination: Slab
    scales: Tensor
    """By layer, those of fp8."""
