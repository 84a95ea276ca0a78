"""The memory of the KV cache."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind
from pdmesh.kv.views import group_views

Scales = Sequence[Sequence[tuple[float, float]]]
"""By group and layer, what an fp8 element of K and of V is multiplied by."""

MADV_POPULATE_WRITE = 23


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's pages, as [page, *item view] (see layouts.py)."""

    keys: Tensor
    values: Tensor
    pool: int
    """Which of a sequence's page tables applies."""
    window: int
    key_scale: float
    value_scale: float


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


def _make_resident(memory: Tensor) -> None:
    """Changes no byte, so a read may land meanwhile. Before Linux 5.14 it does nothing."""
    if sys.platform == "linux" and memory.device.type == "cpu":
        lead = memory.data_ptr() % mmap.PAGESIZE
        start, length = memory.data_ptr() - lead, memory.numel() + lead
        # mmap's own madvise would hold the interpreter's lock throughout.
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), MADV_POPULATE_WRITE
        )


class KvPool:
    """A region for each cache group. It stays mapped until exit."""

    def __init__(
        self,
        geometry: Geometry,
        pool_pages: Sequence[int],
        device: torch.device,
        scales: Scales = (),
    ) -> None:
        """`pool_pages` is the size of each of the geometry's pools."""
        self.geometry = geometry
        self.device = device
        self.regions: list[Tensor] = []
        self.views: list[list[Tensor]] = []
        """By group, K and any V, with all their layers."""
        self.scales: list[Tensor] = []
        """By group, [K or V, layer, 1, 1, 1]. Only conversions to or from fp8 use them."""
        self.layers: list[list[LayerCache]] = []
        """By group, then by layer within the group."""
        pool_of = {group: i for i, pool in enumerate(geometry.pools) for group in pool.groups}
        for index, group in enumerate(geometry.groups):
            pool, pairs = (
                pool_of[index],
                scales[index] if scales else [(1.0, 1.0)] * group.num_layers,
            )
            region = allocate_bytes(pool_pages[pool] * geometry.page_bytes(group), device)
            views = group_views(region, geometry, group)
            keys, values = views[0], _values(views, group)
            self.regions.append(region)
            self.views.append(views)
            self.scales.append(
                torch.tensor(pairs, device=device).T[: len(views), :, None, None, None]
            )
            self.layers.append(
                [
                    LayerCache(keys[:, layer], values[:, layer], pool, group.window, *pair)
                    for layer, pair in enumerate(pairs)
                ]
            )

    def prefault(self, pool: int, start: int, stop: int) -> None:
        """Makes those pages of the pool resident."""
        for index in self.geometry.pools[pool].groups:
            page_bytes = self.geometry.page_bytes(self.geometry.groups[index])
            _make_resident(self.regions[index][start * page_bytes : stop * page_bytes])


def _values(views: list[Tensor], group: CacheGroup) -> Tensor:
    if group.kind is not GroupKind.LATENT:
        return views[-1]
    block_dims = views[0].shape[-1]
    return views[0][..., : -(-group.value_dim // block_dims), : group.value_dim]
