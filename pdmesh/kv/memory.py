"""Allocates one rank's KV cache, and gives each layer its view of the pages."""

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
"""The factors that fp8 elements of K and of V are multiplied by, indexed by group and layer."""

MADV_POPULATE_WRITE = 23
"""Linux's number for this advice, which Python's mmap module doesn't name."""
WARM_TOKENS = 8192
WARM_BYTES = 256 << 20
"""`warm_up` covers this many tokens, within this many bytes."""


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's pages, as [page, *item view] (see layouts.py)."""

    keys: Tensor
    values: Tensor
    pool: int
    """The layer's pool, which says which of a sequence's page tables applies."""
    window: int
    key_scale: float
    value_scale: float


def allocate_bytes(num_bytes: int, device: torch.device) -> Tensor:
    """Returns zeroed, page-aligned memory. On a CPU it becomes resident only as it is used."""
    if device.type != "cpu":
        return torch.zeros(num_bytes, dtype=torch.uint8, device=device)
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel may lack huge pages.
            # With small pages, the page faults of a first transfer stall the running requests.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _make_resident(memory: Tensor) -> None:
    """Faults the memory in. No byte changes, so a read may land there meanwhile.

    Before Linux 5.14 it does nothing.
    """
    if sys.platform == "linux" and memory.device.type == "cpu":
        misalignment = memory.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(memory.data_ptr() - misalignment)
        length = ctypes.c_size_t(memory.numel() + misalignment)
        # The mmap module's madvise would hold the GIL throughout.
        ctypes.CDLL(None).madvise(start, length, MADV_POPULATE_WRITE)


class KvMemory:
    """One rank's KV cache: a region of memory for each cache group, mapped until exit."""

    def __init__(
        self,
        geometry: Geometry,
        pool_pages: Sequence[int],
        device: torch.device,
        scales: Scales = (),
        tensors: Sequence[Tensor] = (),
    ) -> None:
        """`pool_pages` has the number of pages in each of the geometry's pools.

        It allocates each group's memory, unless `tensors` has a contiguous tensor for each.
        """
        self.geometry = geometry
        self.pool_pages = pool_pages
        self.device = device
        self.regions: list[Tensor] = []
        """Each group's bytes."""
        self.views: list[list[Tensor]] = []
        """Each group's K, and its V if that is stored, as [page, layer, *item view]."""
        self.scales: list[Tensor] = []
        """Each group's fp8 scales, as [K or V, layer, 1, 1, 1]. Only conversions use them."""
        self.layers: list[list[LayerCache]] = []
        """The layers' caches, indexed by group and then by layer within the group."""
        pool_of_group: dict[int, int] = {}
        for pool_index, pool in enumerate(geometry.pools):
            pool_of_group |= dict.fromkeys(pool.groups, pool_index)
        for index, group in enumerate(geometry.groups):
            pool_index = pool_of_group[index]
            layer_scales = scales[index] if scales else [(1.0, 1.0)] * group.num_layers
            num_bytes = pool_pages[pool_index] * geometry.page_bytes(group)
            if tensors:
                region = tensors[index].view(-1).view(torch.uint8).view(num_bytes)
            else:
                region = allocate_bytes(num_bytes, device)
            self._add_group(group, pool_index, region, layer_scales)

    def _add_group(
        self,
        group: CacheGroup,
        pool: int,
        region: Tensor,
        layer_scales: Sequence[tuple[float, float]],
    ) -> None:
        views = group_views(region, self.geometry, group)
        keys = views[0]
        values = _value_view(views, group)
        scales = torch.tensor(layer_scales, device=self.device).T  # [K or V, layer]
        layers = [
            LayerCache(keys[:, layer], values[:, layer], pool, group.window, key_scale, value_scale)
            for layer, (key_scale, value_scale) in enumerate(layer_scales)
        ]
        self.regions.append(region)
        self.views.append(views)
        self.scales.append(scales[: len(views), :, None, None, None])
        self.layers.append(layers)

    def prefault(self, pool: int, start: int, stop: int) -> None:
        """Makes the pool's pages from `start` up to `stop` resident."""
        geometry = self.geometry
        for index in geometry.pools[pool].groups:
            page_bytes = geometry.page_bytes(geometry.groups[index])
            _make_resident(self.regions[index][start * page_bytes : stop * page_bytes])

    def warm_up(self) -> None:
        """Makes the first pages resident, which are the first to be handed out.

        In a virtual machine, the first use of a huge page can stall a step for milliseconds.
        """
        geometry = self.geometry
        paged = [index for index, pool in enumerate(geometry.pools) if not pool.is_state]
        page_bytes = sum(geometry.pool_page_bytes(geometry.pools[index]) for index in paged)
        for index in paged:
            self.prefault(index, 0, min(geometry.pages_for(WARM_TOKENS), WARM_BYTES // page_bytes))


def _value_view(views: list[Tensor], group: CacheGroup) -> Tensor:
    """Returns the view of V. A latent's values are the first `value_dim` elements of its keys."""
    if group.kind is not GroupKind.LATENT:
        return views[-1]
    keys = views[0]
    dims_per_block = keys.shape[-1]
    num_dim_blocks = -(-group.value_dim // dims_per_block)
    return keys[..., :num_dim_blocks, : group.value_dim]
