"""Converts a chunk on one rank: packs it into staging, scatters it from there, and checksums it."""

import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pdmesh.kv.views import TORCH_DTYPES, Slab, group_views
from pdmesh.kv_transfer.pages import PageSpan, RankPages
from pdmesh.kv_transfer.plan.pool_plan import Chunk, HeadRoute, PoolPlan


class Packer:
    def __init__(self, pages: RankPages, staging: Tensor) -> None:
        self._pages = pages
        self._staging = staging

    def pack(self, pool_plan: PoolPlan, routes: Iterable[HeadRoute], chunk: Chunk) -> None:
        """Copies the chunk from this prefill rank's pages into its staging buffer."""
        spans = []
        for route in routes:
            offset = pool_plan.source_staging_layout.offsets[route] * pool_plan.num_pages(chunk)
            staged = self._in_staging(pool_plan, route, chunk, chunk.source_staging + offset)
            spans.append((_span(route, chunk, chunk.source_pages), staged))
        self._pages.pack(spans)

    def scatter(self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk) -> None:
        """Copies the route's block from this decode rank's staging buffer into its pages."""
        span = _span(route, chunk, chunk.destination_pages)
        self._pages.scatter(span, self._arrived(pool_plan, route, chunk))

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
        offset = pool_plan.destination_staging_layout.offsets[route] * pool_plan.num_pages(chunk)
        return self._in_staging(pool_plan, route, chunk, chunk.destination_staging + offset)

    def _in_staging(
        self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk, offset: int
    ) -> list[Slab]:
        num_pages = pool_plan.num_pages(chunk)
        block = self._staging.narrow(0, offset, num_pages * pool_plan.page_bytes(route))
        views = group_views(block, pool_plan.destination, pool_plan.block(route))
        return [Slab(view, range(num_pages), 0, chunk.end - chunk.start) for view in views]


def _span(route: HeadRoute, chunk: Chunk, pages: Sequence[int]) -> PageSpan:
    heads = range(route.first_head, route.first_head + route.num_heads)
    return PageSpan(route.group, heads, pages, chunk.start, chunk.end)


def _wire_dtype(pool_plan: PoolPlan, route: HeadRoute) -> torch.dtype:
    return TORCH_DTYPES[pool_plan.destination.for_group(pool_plan.block(route)).dtype]


def _checksum(items: Iterable[Tensor]) -> int:
    checksum = 0
    for item in items:
        data = item.contiguous().flatten().view(torch.uint8).cpu().numpy().data
        checksum = zlib.crc32(data, checksum)
    return checksum
