"""Converts a chunk on one rank: packs it into staging, scatters it from there, and checksums it."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import TORCH_DTYPES, Copy, Slab, convert, group_views
from pdmesh.kv_transfer.plan.pool_plan import Chunk, HeadRoute, PoolPlan

CopyTokens = Callable[[Sequence[Copy]], None]
"""A kernel that copies tokens between views of any geometries, converting their type."""

HEAD_AXIS = 4
"""Of a group's view, which is [page, layer, token block, token, head, ...]."""


class Packer:
    def __init__(self, memory: KvMemory, staging: Tensor, copy_tokens: CopyTokens) -> None:
        self._memory = memory
        self._staging = staging
        self._copy_tokens = copy_tokens

    def pack(self, pool_plan: PoolPlan, routes: Iterable[HeadRoute], chunk: Chunk) -> None:
        """Copies the chunk from this prefill rank's pages into its staging buffer.

        Each cache group's pages are passed over once, however many routes read them.
        """
        copies_by_group: dict[int, list[Copy]] = defaultdict(list)
        for route in routes:
            offset = pool_plan.source_staging_layout.offsets[route] * pool_plan.num_pages(chunk)
            staged = self._in_staging(pool_plan, route, chunk, chunk.source_staging + offset)
            paged = self._in_pages(route, chunk, chunk.source_pages)
            copies_by_group[route.group] += self._copies(route, paged, staged)
        for copies in copies_by_group.values():
            self._copy_tokens(copies)

    def scatter(self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk) -> None:
        """Copies the route's block from this decode rank's staging buffer into its pages."""
        offset = pool_plan.destination_staging_layout.offsets[route] * pool_plan.num_pages(chunk)
        staged = self._in_staging(pool_plan, route, chunk, chunk.destination_staging + offset)
        paged = self._in_pages(route, chunk, chunk.destination_pages)
        self._copy_tokens(self._copies(route, staged, paged))

    def checksum(
        self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk, pages: Sequence[int]
    ) -> int:
        """Sums what the pages hold for the route, in the decode worker's type.

        It shares no kernel with `pack` and `scatter`, so it also checks the conversion.
        """
        dtype = TORCH_DTYPES[pool_plan.destination.for_group(pool_plan.block(route)).dtype]
        slabs = self._in_pages(route, chunk, pages)
        checksum = 0
        for slab, scales in zip(slabs, self._memory.scales[route.group], strict=True):
            values = convert(slab.read(), dtype, scales).contiguous()
            data = values.flatten().view(torch.uint8).cpu().numpy().data
            checksum = zlib.crc32(data, checksum)
        return checksum

    def _copies(
        self, route: HeadRoute, sources: list[Slab], destinations: list[Slab]
    ) -> list[Copy]:
        """Returns a copy for K, and one for V if the group has it."""
        scales = self._memory.scales[route.group]
        return [Copy(*fields) for fields in zip(sources, destinations, scales, strict=True)]

    def _in_pages(self, route: HeadRoute, chunk: Chunk, pages: Sequence[int]) -> list[Slab]:
        geometry = self._memory.geometry
        group = geometry.groups[route.group]
        first_head = route.first_head - group.first_head
        first_token = chunk.start % geometry.for_group(group).page_size
        num_tokens = chunk.end - chunk.start
        return [
            Slab(
                view.narrow(HEAD_AXIS, first_head, route.num_heads), pages, first_token, num_tokens
            )
            for view in self._memory.views[route.group]
        ]

    def _in_staging(
        self, pool_plan: PoolPlan, route: HeadRoute, chunk: Chunk, offset: int
    ) -> list[Slab]:
        num_pages = pool_plan.num_pages(chunk)
        block = self._staging.narrow(0, offset, num_pages * pool_plan.page_bytes(route))
        views = group_views(block, pool_plan.destination, pool_plan.block(route))
        return [Slab(view, range(num_pages), 0, chunk.end - chunk.start) for view in views]
