"""How one pool's pages get from the ranks of one geometry to the ranks of another.

Direct: decode reads prefill's pool into its own, in as few ranges as the geometries allow.
Staged: prefill packs *blocks* in its staging buffer, which are pages in decode's geometry
with the heads of one route. Decode reads a block of large, whole pages into its pool, and any
other, as one range, into its own staging buffer, from where it scatters it.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, Layout
from pdmesh.kv.layouts import item_views
from pdmesh.kv.memo import Memoising
from pdmesh.kv.ranges import Ranges, merged, one_range, page_ranges

ALIGNMENT = 64
RANGE_COST_BYTES = 128 << 10
"""A range costs a transport about as much time as it takes to pack this many bytes."""


@dataclass(frozen=True)
class Route:
    """Heads of one cache group that one decode rank takes from one prefill rank."""

    group: int
    source: int
    destination: int
    first_head: int
    num_heads: int


@dataclass(frozen=True)
class Piece:
    """The tokens of one read. It starts a destination page. A state is token 0 to 1."""

    pool: int
    start: int
    end: int
    source_pages: Sequence[int]
    """From the page that holds `start`."""
    destination_pages: Sequence[int] = ()
    source_replica: int = 0
    source_staging: int = 0
    destination_staging: int = 0
    """Where its blocks start in each side's staging buffers."""
    checksums: Sequence[int] = ()
    """One for each route."""


@dataclass(frozen=True)
class Leg(Memoising):
    """The ranks of a side differ only in the heads that they hold."""

    sources: tuple[Geometry, ...]
    destinations: tuple[Geometry, ...]
    pool: int = 0
    staged: bool = False
    checksums: bool = False
    piece_pages: int = 1
    """Most destination pages in one piece."""

    @property
    def groups(self) -> tuple[int, ...]:
        return self.destinations[0].pools[self.pool].groups

    @property
    def is_state(self) -> bool:
        return self.destinations[0].pools[self.pool].is_state

    @cached_property
    def source(self) -> Geometry:
        """This and `destination` have the page size and layout of the pool."""
        return _storing(self.sources[0], self.groups[0])

    @cached_property
    def destination(self) -> Geometry:
        return _storing(self.destinations[0], self.groups[0])

    @cached_property
    def routes(self) -> list[Route]:
        """Raises ValueError if a wanted head is on no source rank."""
        routes = []
        for destination, geometry in enumerate(self.destinations):
            for group in self.groups:
                wanted = geometry.groups[group]
                if wanted.kind is GroupKind.LATENT and destination:
                    continue  # Every rank needs all of it, so the first reads it for the others.
                held = [source.groups[group].heads for source in self.sources]
                head = wanted.first_head
                while head < wanted.heads.stop:
                    holders = [rank for rank, heads in enumerate(held) if head in heads]
                    if not holders:
                        raise ValueError(f"no prefill rank holds KV head {head}")
                    source = holders[destination % len(holders)]  # Replicas share the reads.
                    count = min(held[source].stop, wanted.heads.stop) - head
                    routes.append(Route(group, source, destination, head, count))
                    head += count
        return routes

    def block(self, route: Route) -> CacheGroup:
        group = self.destinations[0].groups[route.group]
        return dataclasses.replace(group, first_head=route.first_head, num_heads=route.num_heads)

    def page_bytes(self, route: Route) -> int:
        """What the route moves for each destination page."""
        return self.destination.page_bytes(self.block(route))

    def needs_scatter(self, route: Route) -> bool:
        is_part = route.num_heads < self.destinations[0].groups[route.group].num_heads
        return self.staged and (is_part or self.page_bytes(route) < RANGE_COST_BYTES)

    def num_pages(self, piece: Piece) -> int:
        return self.destination.pages_for(piece.end - piece.start)

    def num_bytes(self, piece: Piece) -> int:
        return self.num_pages(piece) * sum(map(self.page_bytes, self.routes))

    def split(self, piece: Piece, num_bytes: int) -> tuple[Piece, Piece | None]:
        """Its first pages, of about this size, and the rest. What is packed or summed is whole."""
        pages = max(1, num_bytes // sum(map(self.page_bytes, self.routes)))
        cut = piece.start + pages * self.destination.page_size
        if self.staged or self.checksums or cut >= piece.end:
            return piece, None
        size, sources, own = self.source.page_size, piece.source_pages, piece.destination_pages
        before = sources[: self.source.pages_for(cut) - piece.start // size]
        after = sources[cut // size - piece.start // size :]
        return (
            dataclasses.replace(piece, end=cut, source_pages=before, destination_pages=own[:pages]),
            dataclasses.replace(
                piece, start=cut, source_pages=after, destination_pages=own[pages:]
            ),
        )

    @cached_property
    def packing(self) -> "Packing":
        """Of the prefill ranks' staging. Decode ranks that hold the same heads share a block."""
        routes = self.routes if self.staged else []
        return Packing(
            [
                (r, r.source, (r.group, r.first_head, r.num_heads), self.page_bytes(r))
                for r in routes
            ]
        )

    @cached_property
    def landing(self) -> "Packing":
        """Of the decode ranks' staging."""
        routes = filter(self.needs_scatter, self.routes)
        return Packing([(r, r.destination, r, self.page_bytes(r)) for r in routes])

    def ranges(self, route: Route, piece: Piece) -> Ranges:
        group, pages = route.group, piece.destination_pages
        if not self.staged:
            return self._direct_ranges(route, piece)
        size, count, staging = self.page_bytes(route), len(pages), len(self.sources[0].groups)
        packed_at = piece.source_staging + self.packing.offsets[route] * count
        if self.needs_scatter(route):
            lands_at = piece.destination_staging + self.landing.offsets[route] * count
            landing = len(self.destinations[0].groups)
            return one_range(staging, landing, packed_at, lands_at, size * count)
        ranges = page_ranges(group, size, range(count), pages)
        remote = ranges.remote_offsets + packed_at
        return Ranges(staging, group, remote, ranges.local_offsets, ranges.lengths)

    @property
    def can_be_direct(self) -> bool:
        """A transport only copies, and between `vectorized_5d` and another it would by element."""
        vectorized = {
            side.layout is Layout.VECTORIZED_5D for side in (self.source, self.destination)
        }
        ends = map(self._ends, self.routes)
        return len(vectorized) == 1 and all(ours.dtype is theirs.dtype for ours, theirs in ends)

    @property
    def direct_is_cheaper(self) -> bool:
        if not self.can_be_direct:
            return False
        lengths = [self._runs(r)[2] for r in self.routes if not self._moves_whole_pages(r)]
        return not lengths or bool(np.concatenate(lengths).mean() >= RANGE_COST_BYTES)

    def _moves_whole_pages(self, route: Route) -> bool:
        source, destination = self._ends(route)
        heads = {side.groups[0].num_heads for side in (source, destination)}
        alike = (source.page_size, source.layout) == (destination.page_size, destination.layout)
        return alike and heads == {route.num_heads}

    @property
    def _stride_tokens(self) -> int:
        """This many tokens, from a multiple of it, lie within one page on both sides."""
        return math.gcd(self.source.page_size, self.destination.page_size)

    def _ends(self, route: Route) -> tuple[Geometry, Geometry]:
        source, destination = self.sources[route.source], self.destinations[route.destination]
        return _storing(source, route.group), _storing(destination, route.group)

    def _runs(self, route: Route) -> tuple[NDArray[np.int64], ...]:
        """For the first stride of one layer: each run's two offsets, length, and 0 for K or 1."""
        halves, ends = [], self._ends(route)
        if self.is_state:  # Its heads are one run, too long to find element by element.
            head_bytes = ends[0].groups[0].key_dim * ends[0].dtype.element_bytes
            heads = [route.first_head - side.groups[0].first_head for side in ends]
            return tuple(np.array([count * head_bytes]) for count in (*heads, route.num_heads, 0))
        for half in range(len(self.block(route).stored_dims)):
            sides = []
            for side in ends:
                (group,) = side.groups
                first_head = route.first_head - group.first_head
                at = item_views(side, group)[half].offsets(
                    self._stride_tokens, first_head, route.num_heads
                )
                sides.append(
                    at.ravel() * side.dtype.element_bytes
                    + half * side.item_bytes(group, group.key_dim)
                )
            order = sides[1].argsort()
            lengths = np.full(len(order), ends[0].dtype.element_bytes)
            runs = merged(sides[0][order], sides[1][order], lengths)
            halves.append([*runs, np.full(len(runs[0]), half)])
        return tuple(np.concatenate(column) for column in zip(*halves, strict=True))

    def _direct_ranges(self, route: Route, piece: Piece) -> Ranges:
        tables = piece.source_pages, piece.destination_pages
        if self._moves_whole_pages(route):
            return page_ranges(route.group, self.page_bytes(route), *tables)
        *run_offsets, lengths, halves = self._runs(route)
        starts = np.arange(piece.start, piece.end, self._stride_tokens)
        offsets = []
        for side, table, runs in zip(self._ends(route), tables, run_offsets, strict=True):
            (group,) = side.groups
            page_bytes = side.page_bytes(group)
            pages = np.array(table, np.int64)[
                starts // side.page_size - piece.start // side.page_size
            ]
            within = [
                view.token_offsets(starts % side.page_size) for view in item_views(side, group)
            ]
            by_run = (
                np.stack(within, 1)[:, halves] * side.dtype.element_bytes + runs
            )  # [stride, run]
            layers = np.arange(0, page_bytes, page_bytes // group.num_layers)
            offsets.append((pages * page_bytes)[:, None, None] + layers[:, None] + by_run[:, None])
        remote, local = offsets
        lengths = np.broadcast_to(lengths, remote.shape)
        return Ranges(
            route.group, route.group, *merged(remote.ravel(), local.ravel(), lengths.ravel())
        )


def _storing(geometry: Geometry, group: int) -> Geometry:
    return geometry.storing(geometry.groups[group])


class Packing:
    """Where blocks lie in one side's staging buffers, for a piece of one page.

    For a piece of n pages, every offset and the size are n times as large.
    """

    def __init__(self, blocks: Sequence[tuple[Route, int, Hashable, int]]) -> None:
        """Each is a route, the rank whose buffer holds its block, the block's key and its size."""
        self.offsets: dict[Route, int] = {}
        placed: dict[tuple[int, Hashable], int] = {}
        used: dict[int, int] = {}
        for route, rank, key, size in blocks:
            if (rank, key) not in placed:
                placed[rank, key] = used.get(rank, 0)
                used[rank] = placed[rank, key] + -(-size // ALIGNMENT) * ALIGNMENT
            self.offsets[route] = placed[rank, key]
        self.page_bytes = max(used.values(), default=0)
