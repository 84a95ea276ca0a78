"""The memory of the KV cache."""

import contextlib
import mmap
import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from pdmesh.kv.geometry import CacheGroup, Geometry
from pdmesh.kv.layouts import ItemShape, logical_view


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's pages, as logical views (see layouts.py)."""

    keys: Tensor
    values: Tensor
    group: int
    window: int


def allocate_bytes(num_bytes: int, device: torch.device) -> Tensor:
    """Zeroed, page-aligned memory. On a CPU it becomes resident only as it is used."""
    if device.type != "cpu":
        return torch.zeros(num_bytes, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel may lack huge pages.
            # With small pages, the faults of a first transfer stall the answers under way.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class KvPool:
    """A region of `num_pages` pages for each cache group. It stays mapped until exit."""

    def __init__(self, geometry: Geometry, num_pages: int, device: torch.device) -> None:
        self.geometry = geometry
        self.num_pages = num_pages
        self.device = device
        self.regions = [
            allocate_bytes(num_pages * geometry.page_bytes(group), device)
            for group in geometry.groups
        ]
        self.layers = [self._layers(index, group) for index, group in enumerate(geometry.groups)]
        """By group, then by layer within the group."""

    def _layers(self, index: int, group: CacheGroup) -> list[LayerCache]:
        geometry = self.geometry
        dims = (group.key_dim, group.value_dim)
        layers = []
        for layer in self.regions[index].view(self.num_pages, group.num_layers, -1).unbind(1):
            # The split and the views fail unless the derived lengths fit the real tensors.
            items = layer.split_with_sizes([geometry.item_bytes(group, dim) for dim in dims], 1)
            keys, values = (
                logical_view(
                    geometry.layout,
                    item.view(getattr(torch, geometry.dtype)),
                    ItemShape(
                        geometry.page_size, group.num_heads, dim, geometry.vector_len, is_key
                    ),
                )
                for item, dim, is_key in zip(items, dims, (True, False), strict=True)
            )
            layers.append(LayerCache(keys, values, index, group.window))
        return layers
