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


def dtype_name(dtype: torch.dtype) -> str:
    """Returns a type's name as settings spell it, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")


def group_views(memory: Tensor, geometry: Geometry, group: CacheGroup) -> list[Tensor]:
    """Views `memory`, which is whole pages of bytes, as K and any V: [page, layer, *item view]."""
    dtype = TORCH_DTYPES[geometry.for_group(group).dtype]
    item_bytes = [geometry.item_bytes(group, dim) for dim in group.stored_dims]
    # torch raises here unless the lengths that the geometry derived fit the real tensor.
    layers = memory.view(-1, group.num_layers, sum(item_bytes))
    items = layers.split_with_sizes(item_bytes, 2)
    views = []
    for item, item_view in zip(items, item_views(geometry, group), strict=True):
        typed = item.view(dtype)  # [page, layer, element]
        shape = (*typed.shape[:2], *item_view.shape)
        strides = (*typed.stride()[:2], *item_view.strides)
        views.append(typed.as_strided(shape, strides))
    return views


def convert(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    """Returns `x` in another type. An fp8 element stands for its value times `scale`."""
    if x.dtype is dtype:
        return x
    if x.dtype is FP8:
        return (x.float() * scale).to(dtype)
    if dtype is FP8:
        largest = torch.finfo(FP8).max
        return (x.float() / scale).clamp(-largest, largest).to(FP8)
    return x.to(dtype)


def _indexable(x: Tensor) -> Tensor:
    """Views fp8 as bytes, since torch can't index fp8 tensors on every device."""
    return x.view(torch.uint8) if x.dtype is FP8 else x


def read_tokens(view: Tensor, pages: Tensor, num_tokens: int) -> Tensor:
    """Returns a sequence's first tokens from one layer's view, as [token, head, dim]."""
    gathered = _indexable(view)[pages]  # [page, *item view]
    tokens = gathered.flatten(0, 2).flatten(2)
    return tokens[:num_tokens].view(view.dtype)


def write_tokens(view: Tensor, pages: Tensor, offsets: Tensor, values: Tensor) -> None:
    """Stores values[i], which is [head, dim], as token offsets[i] of page pages[i]."""
    block_tokens = view.shape[2]
    blocked = torch.unflatten(_indexable(values), 2, view.shape[4:])
    _indexable(view)[pages, offsets // block_tokens, offsets % block_tokens] = blocked


@dataclass(frozen=True)
class Slab:
    """Consecutive tokens of some heads, in every layer of a group's K or V."""

    view: Tensor
    """The group's [page, layer, *item view], narrowed to those heads."""
    pages: Sequence[int]
    first_token: int
    """The position of the first token within the first page."""
    num_tokens: int

    def read(self) -> Tensor:
        """Returns the tokens as [layer, token, head, dim]."""
        paged = _indexable(self.view)[torch.tensor(self.pages)].transpose(0, 1)
        tokens = paged.flatten(1, 3).flatten(3).narrow(1, self.first_token, self.num_tokens)
        return tokens.view(self.view.dtype)

    def write(self, values: Tensor) -> None:
        """Stores `values`, which is [layer, token, head, dim]."""
        view = _indexable(self.view)
        _, _, token_blocks, block_tokens, *_ = view.shape
        page_size = token_blocks * block_tokens
        positions = torch.arange(self.first_token, self.first_token + self.num_tokens)
        pages = torch.tensor(self.pages)[positions // page_size]
        offsets = positions % page_size
        blocked = torch.unflatten(_indexable(values), 3, view.shape[5:]).transpose(0, 1)
        view[pages, :, offsets // block_tokens, offsets % block_tokens] = blocked


class Copy(NamedTuple):
    """A copy between two slabs of one shape, whose layouts, page sizes and types may differ."""

    source: Slab
    destination: Slab
    scales: Tensor
    """The fp8 scale of each layer, as [layer, 1, 1, 1]."""


def copy_tokens(copies: Sequence[Copy]) -> None:
    """Makes the copies in plain torch. A back end may have a faster kernel for them."""
    for source, destination, scales in copies:
        destination.write(convert(source.read(), destination.view.dtype, scales))
