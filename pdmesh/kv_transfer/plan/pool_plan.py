"""How one pool's pages get from the ranks of one geometry to the ranks of another.

The *routes* say which rank reads which heads from which (routes.py). A plan then moves all of
its routes in one of two ways:

- Direct: decode reads prefill's pages into its own, in as few ranges as the two geometries
  allow (direct.py).
- Staged: prefill packs *blocks* in its staging buffer (staging_layout.py). A block is pages in
  decode's geometry, with only the heads of one route. If those are large and have all of the
  decode rank's heads, decode reads them straight into its pages. It reads any other block as one
  range into its own staging buffer, and scatters it from there.
"""

import dataclasses
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from pdmesh.kv.geometry import CacheGroup, Geometry, Layout, Pool
from pdmesh.kv_transfer.plan.chunk import Chunk
from pdmesh.kv_transfer.plan.direct import DirectRoute
from pdmesh.kv_transfer.plan.routes import HeadRoute, plan_routes
from pdmesh.kv_transfer.plan.staging_layout import StagingBlock, StagingLayout
from pdmesh.kv_transfer.transport.ranges import Ranges, one_range, page_ranges

__all__ = ["Chunk", "HeadRoute", "PoolPlan"]

RANGE_COST_BYTES = 128 << 10
"""A range costs a transport about as much time as it takes to pack this many bytes."""
MAX_UNPICKLED_PLANS = 256


@dataclass(frozen=True)
class PoolPlan:
    """The transfer of one pool. The ranks of one side differ only in the heads that they hold."""

    sources: tuple[Geometry, ...]
    """The geometry of each rank of a prefill replica."""
    destinations: tuple[Geometry, ...]
    """The geometry of each rank of a decode replica."""
    pool: int = 0
    staged: bool = False
    checksums: bool = False
    always_scatters: bool = False
    """Whether decode's pages are in another engine's order, so that no read can land in them."""
    chunk_pages: int = 1
    """A chunk has at most this many destination pages."""

    def __reduce__(self) -> tuple[Callable[[bytes], "PoolPlan"], tuple[bytes]]:
        """A plan goes to the ranks with every chunk. Each builds it once, and keeps its caches."""
        return _unpickled, (self._pickled_fields,)

    @cached_property
    def _pickled_fields(self) -> bytes:
        return pickle.dumps([getattr(self, field.name) for field in dataclasses.fields(self)])

    @property
    def _destination_pool(self) -> Pool:
        return self.destinations[0].pools[self.pool]

    @property
    def groups(self) -> tuple[int, ...]:
        """The indices of the cache groups that are moved."""
        return self._destination_pool.groups

    @property
    def is_state(self) -> bool:
        return self._destination_pool.is_state

    @cached_property
    def source(self) -> Geometry:
        """A geometry with the page size and layout that the pool has on prefill."""
        return _group_geometry(self.sources[0], self.groups[0])

    @cached_property
    def destination(self) -> Geometry:
        """A geometry with the page size and layout that the pool has on decode."""
        return _group_geometry(self.destinations[0], self.groups[0])

    @cached_property
    def routes(self) -> list[HeadRoute]:
        """Raises ValueError if no prefill rank holds a head that decode needs."""
        return plan_routes(self.sources, self.destinations, self.groups, not self.always_scatters)

    def _destination_group(self, route: HeadRoute) -> CacheGroup:
        return self.destinations[0].groups[route.group]

    def block(self, route: HeadRoute) -> Geometry:
        """Describes the route's block: decode's cache group alone, with only the route's heads."""
        return self._blocks[route]

    @cached_property
    def _blocks(self) -> dict[HeadRoute, Geometry]:
        blocks = {}
        for route in self.routes:
            whole = self._destination_group(route)
            own = dataclasses.replace(whole, first_head=route.first_head, num_heads=route.num_heads)
            blocks[route] = self.destinations[0].for_group(own)
        return blocks

    def page_bytes(self, route: HeadRoute) -> int:
        """Returns the bytes that the route moves for each destination page."""
        return self._page_bytes[route]

    @cached_property
    def _page_bytes(self) -> dict[HeadRoute, int]:
        return {route: block.page_bytes(*block.groups) for route, block in self._blocks.items()}

    @cached_property
    def total_page_bytes(self) -> int:
        """The bytes that all routes together move for each destination page."""
        return sum(map(self.page_bytes, self.routes))

    def num_pages(self, chunk: Chunk) -> int:
        """Returns the number of destination pages that the chunk fills."""
        return self.destination.pages_for(chunk.end - chunk.start)

    def num_bytes(self, chunk: Chunk) -> int:
        return self.num_pages(chunk) * self.total_page_bytes

    def split(self, chunk: Chunk, num_bytes: int) -> tuple[Chunk, Chunk | None]:
        """Returns the chunk's first pages, of about `num_bytes`, and the rest if there is any.

        A chunk that is staged or has checksums is never split, since both cover it as a whole.
        """
        num_pages = max(1, num_bytes // self.total_page_bytes)
        cut = chunk.start + num_pages * self.destination.page_size
        if self.staged or self.checksums or cut >= chunk.end:
            return chunk, None
        # If the cut falls inside a source page, both parts list that page.
        first_source_page = chunk.start // self.source.page_size
        pages_to_cut = self.source.pages_for(cut) - first_source_page
        whole_pages_to_cut = cut // self.source.page_size - first_source_page
        first = dataclasses.replace(
            chunk,
            end=cut,
            source_pages=chunk.source_pages[:pages_to_cut],
            destination_pages=chunk.destination_pages[:num_pages],
        )
        rest = dataclasses.replace(
            chunk,
            start=cut,
            source_pages=chunk.source_pages[whole_pages_to_cut:],
            destination_pages=chunk.destination_pages[num_pages:],
        )
        return first, rest

    def ranges(self, route: HeadRoute, chunk: Chunk) -> Ranges:
        """Returns the ranges that the route's decode rank reads for this chunk."""
        if self.staged:
            return self._staged_ranges(route, chunk)
        return self._direct(route).ranges(chunk)

    @property
    def can_be_direct(self) -> bool:
        """Whether plain copies of bytes, which are all that a transport makes, can do the job.

        They can't change a type. Between `vectorized_5d` and another layout they would have to
        move single elements.
        """
        source_is_vectorized = self.source.layout is Layout.VECTORIZED_5D
        destination_is_vectorized = self.destination.layout is Layout.VECTORIZED_5D
        if source_is_vectorized != destination_is_vectorized:
            return False
        return all(self._direct(route).keeps_dtype for route in self.routes)

    @property
    def direct_is_cheaper(self) -> bool:
        """Whether direct ranges are whole pages, or so long on average that packing won't pay."""
        if not self.can_be_direct:
            return False
        routes = map(self._direct, self.routes)
        run_lengths = [route.runs().lengths for route in routes if not route.moves_whole_pages]
        if not run_lengths:
            return True
        return bool(np.concatenate(run_lengths).mean() >= RANGE_COST_BYTES)

    def _direct(self, route: HeadRoute) -> DirectRoute:
        source = _group_geometry(self.sources[route.source], route.group)
        destination = _group_geometry(self.destinations[route.destination], route.group)
        return DirectRoute(route, source, destination)

    def needs_scatter(self, route: HeadRoute) -> bool:
        """Whether the route's block lands in decode's staging buffer, and not in its pages."""
        if not self.staged:
            return False
        lacks_heads = route.num_heads < self._destination_group(route).num_heads
        return self.always_scatters or lacks_heads or self.page_bytes(route) < RANGE_COST_BYTES

    @cached_property
    def source_staging_layout(self) -> StagingLayout:
        """The layout of prefill's staging. Decode ranks that hold the same heads share a block."""
        blocks = []
        if self.staged:
            for route in self.routes:
                heads = (route.group, route.first_head, route.num_heads)
                blocks.append(StagingBlock(route, route.source, heads, self.page_bytes(route)))
        return StagingLayout(blocks)

    @cached_property
    def destination_staging_layout(self) -> StagingLayout:
        """The layout of decode's staging, which has a block for each route that is scattered."""
        return StagingLayout(
            StagingBlock(route, route.destination, route, self.page_bytes(route))
            for route in self.routes
            if self.needs_scatter(route)
        )

    def source_offset(self, route: HeadRoute, chunk: Chunk) -> int:
        """Returns where the route's block starts in prefill's staging buffer."""
        offset = self.source_staging_layout.offsets[route]
        return chunk.source_staging + offset * self.num_pages(chunk)

    def destination_offset(self, route: HeadRoute, chunk: Chunk) -> int:
        """Returns where the route's block, which is scattered, starts in decode's staging."""
        offset = self.destination_staging_layout.offsets[route]
        return chunk.destination_staging + offset * self.num_pages(chunk)

    def _staged_ranges(self, route: HeadRoute, chunk: Chunk) -> Ranges:
        page_bytes = self.page_bytes(route)
        num_pages = len(chunk.destination_pages)
        source_region = _staging_region(self.sources[0])
        source_offset = self.source_offset(route, chunk)
        if self.needs_scatter(route):
            return one_range(
                remote_region=source_region,
                local_region=_staging_region(self.destinations[0]),
                remote_offset=source_offset,
                local_offset=self.destination_offset(route, chunk),
                length=page_bytes * num_pages,
            )
        # The block's pages are consecutive, and each goes straight to its destination page.
        pages = page_ranges(route.group, page_bytes, range(num_pages), chunk.destination_pages)
        return Ranges(
            remote_region=source_region,
            local_region=route.group,
            remote_offsets=source_offset + pages.remote_offsets,
            local_offsets=pages.local_offsets,
            lengths=pages.lengths,
        )


@lru_cache(MAX_UNPICKLED_PLANS)
def _unpickled(fields: bytes) -> PoolPlan:
    return PoolPlan(*pickle.loads(fields))


def _group_geometry(geometry: Geometry, group: int) -> Geometry:
    return geometry.for_group(geometry.groups[group])


def _staging_region(geometry: Geometry) -> int:
    """A rank registers a region for each cache group, in order, and then its staging buffer."""
    return len(geometry.groups)
