"""Arranges the caches of a rank's layers as pdmesh's cache groups, pools and pages."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.integrations.vllm.blocks import GroupBlocks, PoolBlocks
from pdmesh.integrations.vllm.pages import LayerRun, StoredItem, VllmPages
from pdmesh.integrations.vllm.probe import Axis, ItemOrder
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout


@dataclass(frozen=True)
class LayerCache:
    """One cache of one layer. A recurrent layer has several."""

    shape: CacheGroup
    """It is a group of one layer, with this rank's heads."""
    dtype: KvDtype
    vllm_group: int
    block_size: int
    tensor: Tensor
    orders: Sequence[ItemOrder]
    scales: Sequence[float] = (1.0, 1.0)
    dim_order: Tensor | None = None
    place_in_layer: int = 0
    """A layer's caches stay in separate groups even if they are alike, as those of Q and K are."""


class CacheDescription(NamedTuple):
    geometry: Geometry
    pools: list[PoolBlocks]


def arrange(caches: Sequence[LayerCache], num_blocks: int) -> tuple[CacheDescription, VllmPages]:
    """`caches` is in the model's order. They are grouped as the built-in engine groups its own."""
    alike: dict[tuple[CacheGroup, int], list[LayerCache]] = {}
    for cache in caches:
        alike.setdefault((cache.shape, cache.place_in_layer), []).append(cache)
    grouped = sorted(alike.values(), key=lambda group: (_is_state(group[0]), group[0].shape.window))
    geometry = _geometry(grouped)
    pools = []
    items: dict[int, list[StoredItem]] = {}
    for pool in geometry.pools:
        in_pool = [cache for index in pool.groups for cache in grouped[index]]
        parts = _share_out_pages(in_pool, geometry.page_size)
        pools.append(PoolBlocks(tuple(parts.values()), pool.is_state))
        for index in pool.groups:
            items[index] = _stored_items(grouped[index], parts, num_blocks)
    pages = VllmPages(geometry, [items[index] for index in range(len(grouped))])
    return CacheDescription(geometry, pools), pages


def _is_state(cache: LayerCache) -> bool:
    return cache.shape.kind is GroupKind.STATE


def _geometry(grouped: list[list[LayerCache]]) -> Geometry:
    paged = [cache for group in grouped for cache in group if not _is_state(cache)]
    dtypes = {cache.dtype for cache in paged}
    if len(dtypes) != 1:
        found = " and ".join(sorted(dtypes)) or "no attention layer"
        raise StartupError(f"a handoff needs KV of one type, and vLLM's cache has {found}")
    page_size = math.lcm(*(cache.block_size for cache in paged))
    groups = [dataclasses.replace(group[0].shape, num_layers=len(group)) for group in grouped]
    return Geometry(page_size, Layout.NHD, dtypes.pop(), tuple(groups))


def _share_out_pages(caches: list[LayerCache], page_size: int) -> dict[int, GroupBlocks]:
    """Returns the part of each of vLLM's groups in the pages of one pool."""
    parts: dict[int, GroupBlocks] = {}
    num_fields = 0
    for cache in caches:
        if cache.vllm_group not in parts:
            blocks_per_page = 1 if _is_state(cache) else page_size // cache.block_size
            parts[cache.vllm_group] = GroupBlocks(cache.vllm_group, num_fields, blocks_per_page)
            num_fields += blocks_per_page
    return parts


def _stored_items(
    layers: list[LayerCache], parts: dict[int, GroupBlocks], num_blocks: int
) -> list[StoredItem]:
    runs_of_layers = _find_runs(layers)
    items = []
    for item in range(len(layers[0].orders)):
        runs = []
        for places in runs_of_layers:
            first = layers[places[0]]
            order = first.orders[item]
            layer_stride = _distance(first, layers[places[1]]) if len(places) > 1 else 0
            view = order.view(first.tensor, num_blocks, Axis(len(places), layer_stride))
            head_axis = view.dim() - len(order.dim_axes) - 1
            runs.append(LayerRun(places, parts[first.vllm_group], view, head_axis))
        device = layers[0].tensor.device
        scales = torch.tensor([layer.scales[item] for layer in layers], device=device)
        items.append(StoredItem(runs, scales.view(-1, 1, 1, 1), layers[0].dim_order))
    return items


def _find_runs(layers: list[LayerCache]) -> list[list[int]]:
    """Returns lists of layers that one strided view can cover, so that one copy moves them all."""
    runs: list[list[int]] = []
    for place, layer in enumerate(layers):
        run = next((run for run in runs if _extends([layers[i] for i in run], layer)), None)
        if run is None:
            runs.append([place])
        else:
            run.append(place)
    return runs


def _extends(run: list[LayerCache], layer: LayerCache) -> bool:
    last = run[-1]
    shares_memory = (
        last.tensor.untyped_storage().data_ptr() == layer.tensor.untyped_storage().data_ptr()
    )
    if not (shares_memory and last.vllm_group == layer.vllm_group and last.orders == layer.orders):
        return False
    distance = _distance(last, layer)
    return distance > 0 and (len(run) == 1 or distance == _distance(run[0], run[1]))


def _distance(first: LayerCache, second: LayerCache) -> int:
    return int(second.tensor.storage_offset() - first.tensor.storage_offset())
