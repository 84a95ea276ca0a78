"""Converts a chunk on one rank: packs it into staging, scatters it from there, and checksums it."""

import functools
import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pdmesh.kv.geometry import Geometry
from pdmesh.kv.views import TORCH_DTYPES, Slab, group_views
from pdmesh.kv_transfer.pages import MAX_CACHED_VIEWS, PageSpan, RankPages
from pdmesh.kv_transfer.plan.pool_plan import Chunk, HeadRoute, PoolPlan


class Packer:
    def __init__(self, pages: RankPages, staging: Tensor) -> None:
        self._pages = pages
        self._staging = staging
        self._block_views = functools.lru_cache(MAX_CACHED_VIEWS)(self._view_block)

    def pack(self, pool_plan: PoolPlan, routes: Iterable[HeadRoute], chunk: Chunk) -> None:
        """Copies the chunk from this prefill rank's pages into its staging buffer."""
        spans = []
        for route in routes:
            staged = self._slabs(pool_plan, route, chunk, pool_plan.source_offset(route, chunk))
            spans.append((_span(route, chunk, chunk.source_pages), staged))
        self._pages.pack(spans)

    def scatter(self, pool_plan: PoolPlan, routes: Iterable[HeadRoute], chunk: Chunk) -> None:
        """Copies the routes' blocks from this decode rank's staging buffer into its pages."""
        spans = []
        for route in routes:
            staged = self._arrived(pool_plan, route, chunk)
            spans.append((_span(route, chunk, chunk.destination_pages), staged))
        self._pages.scatter(spans)

    # A checksum sums what the pages hold for a route, in the decode worker's type. It shares no
    # kernel with `pack` and `scatter`, so it also checks the conversion.

    def source_checksum(self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk) -> int:
        span = _span(route, chunk, chunk.source_pages)
        return _checksum(self._pages.read(span, _wire_dtype(pool_plan, route)))

    def destination_checksum(self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk) -> int:
        """Tokens that the pages don't keep are summed as they arrived."""
        span = _span(route, chunk, chunk.destination_pages)
        items = self._pages.read(span, _wire_dtype(pool_plan, route))
        if num_dropped := self._pages.num_dropped(span):
            for item, slab in zip(items, self._arrived(pool_plan, route, chunk), strict=True):
                item[:, :num_dropped] = slab.read()[:, :num_dropped]
        return _checksum(items)

    def _arrived(self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk) -> list[Slab]:
        return self._slabs(pool_plan, route, chunk, pool_plan.destination_offset(route, chunk))

    def _slabs(
        self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk, offset: int
    ) -> list[Slab]:
        """Returns K and any V of the route's block, which starts at this offset in staging."""
        first_page, view_offset = divmod(offset, pool_plan.page_bytes(route))
        pages = range(first_page, first_page + pool_plan.num_pages(chunk))
        views = self._block_views(pool_plan.block(route), view_offset)
        return [Slab(view, pages, 0, chunk.end - chunk.start) for view in views]

    def _view_block(self, block: Geometry, offset: int) -> list[Tensor]:
        """Views the staging buffer from `offset` on as pages of the block, as many as fit."""
        (group,) = block.groups
        page_bytes = block.page_bytes(group)
        num_pages = (len(self._staging) - offset) // page_bytes
        return group_views(self._staging.narrow(0, offset, num_pages * page_bytes), block, group)


def _span(route: HeadRoute, chunk: Chunk, pages: Sequence[int]) -> PageSpan:
    heads = range(route.first_head, route.first_head + route.num_heads)
    return PageSpan(route.group, heads, pages, chunk.start, chunk.end)


def _wire_dtype(pool_plan: PoolPlan, route: HeadRoute) -> torch.dtype:
    return TORCH_DTYPES[pool_plan.block(route).dtype]


def _checksum(items: Iterable[Tensor]) -> int:
    checksum = 0
    for item in items:
        data = item.contiguous().flatten().view(torch.uint8).cpu().numpy().data
        checksum = zlib.crc32(data, checksum)
    return checksum
