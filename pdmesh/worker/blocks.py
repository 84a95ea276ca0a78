"""One rank's work on the bytes of a piece: packing, scattering and checksums."""

import zlib
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from pdmesh.kernels.base import Kernels
from pdmesh.kv.leg import Leg, Piece, Route
from pdmesh.kv.pool import KvPool
from pdmesh.kv.views import TORCH_DTYPES, Copy, Slab, convert, group_views


class Blocks:
    def __init__(self, kernels: Kernels, pool: KvPool, staging: Tensor) -> None:
        self._kernels = kernels
        self._pool = pool
        self._staging = staging

    def pack(self, leg: Leg, routes: Iterable[Route], piece: Piece) -> None:
        """In one pass over each group's pages, however many routes share them."""
        by_group: dict[int, list[Copy]] = defaultdict(list)
        for route in routes:
            start = piece.source_staging + leg.packing.offsets[route] * leg.num_pages(piece)
            pooled = self._in_pool(route, piece, is_source=True)
            staged = self._in_staging(leg, route, piece, start)
            by_group[route.group] += self._copies(route, pooled, staged)
        for copies in by_group.values():
            self._kernels.copy_tokens(copies)

    def scatter(self, leg: Leg, route: Route, piece: Piece) -> None:
        start = piece.destination_staging + leg.landing.offsets[route] * leg.num_pages(piece)
        pooled = self._in_pool(route, piece, is_source=False)
        staged = self._in_staging(leg, route, piece, start)
        self._kernels.copy_tokens(self._copies(route, staged, pooled))

    def checksum(self, leg: Leg, route: Route, piece: Piece, is_source: bool) -> int:
        """Of what the pool holds, by other code than packs it, so it covers the conversion too."""
        checksum, dtype = 0, TORCH_DTYPES[leg.destination.storing(leg.block(route)).dtype]
        slabs = self._in_pool(route, piece, is_source)
        for slab, scales in zip(slabs, self._pool.scales[route.group], strict=True):
            values = convert(slab.read(), dtype, scales).contiguous()
            checksum = zlib.crc32(values.flatten().view(torch.uint8).cpu().numpy().data, checksum)
        return checksum

    def _copies(self, route: Route, sources: list[Slab], destinations: list[Slab]) -> list[Copy]:
        halves = zip(sources, destinations, self._pool.scales[route.group], strict=True)
        return [Copy(*half) for half in halves]

    def _in_pool(self, route: Route, piece: Piece, is_source: bool) -> list[Slab]:
        group = self._pool.geometry.groups[route.group]
        pages = piece.source_pages if is_source else piece.destination_pages
        first_head = route.first_head - group.first_head
        tokens = piece.start % self._pool.geometry.storing(group).page_size, piece.end - piece.start
        return [
            Slab(view.narrow(4, first_head, route.num_heads), pages, *tokens)
            for view in self._pool.views[route.group]
        ]

    def _in_staging(self, leg: Leg, route: Route, piece: Piece, start: int) -> list[Slab]:
        num_pages = leg.num_pages(piece)
        memory = self._staging.narrow(0, start, num_pages * leg.page_bytes(route))
        views = group_views(memory, leg.destination, leg.block(route))
        return [Slab(view, range(num_pages), 0, piece.end - piece.start) for view in views]
