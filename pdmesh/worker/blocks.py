"""One rank's work on the bytes of a piece: packing, scattering and checksums."""

import zlib

import torch
from torch import Tensor

from pdmesh.kernels.base import Kernels
from pdmesh.kv.plan import Piece, Plan, Route
from pdmesh.kv.pool import KvPool
from pdmesh.kv.views import TORCH_DTYPES, Slab, convert, group_views


class Blocks:
    def __init__(self, kernels: Kernels, pool: KvPool, staging: Tensor) -> None:
        self._kernels = kernels
        self._pool = pool
        self._staging = staging

    def pack(self, plan: Plan, route: Route, piece: Piece) -> None:
        start = piece.source_staging + plan.packing.offsets[route] * plan.num_pages(piece)
        pooled = self._in_pool(route, piece, is_source=True)
        self._copy(route, pooled, self._in_staging(plan, route, piece, start))

    def scatter(self, plan: Plan, route: Route, piece: Piece) -> None:
        start = piece.destination_staging + plan.landing.offsets[route] * plan.num_pages(piece)
        pooled = self._in_pool(route, piece, is_source=False)
        self._copy(route, self._in_staging(plan, route, piece, start), pooled)

    def checksum(self, plan: Plan, route: Route, piece: Piece, is_source: bool) -> int:
        """Of what the pool holds, by other code than packs it, so it covers the conversion too."""
        checksum, dtype = 0, TORCH_DTYPES[plan.destination.dtype]
        slabs = self._in_pool(route, piece, is_source)
        for slab, scales in zip(slabs, self._pool.scales[route.group], strict=True):
            values = convert(slab.read(), dtype, scales).contiguous()
            checksum = zlib.crc32(values.flatten().view(torch.uint8).cpu().numpy().data, checksum)
        return checksum

    def _copy(self, route: Route, sources: list[Slab], destinations: list[Slab]) -> None:
        for ends in zip(sources, destinations, self._pool.scales[route.group], strict=True):
            self._kernels.copy_tokens(*ends)

    def _in_pool(self, route: Route, piece: Piece, is_source: bool) -> list[Slab]:
        geometry = self._pool.geometry
        pages = (piece.source_pages if is_source else piece.destination_pages)[route.group]
        first_head = route.first_head - geometry.groups[route.group].first_head
        tokens = piece.start % geometry.page_size, piece.end - piece.start
        return [
            Slab(view.narrow(4, first_head, route.num_heads), pages, *tokens)
            for view in self._pool.views[route.group]
        ]

    def _in_staging(self, plan: Plan, route: Route, piece: Piece, start: int) -> list[Slab]:
        num_pages = plan.num_pages(piece)
        memory = self._staging.narrow(0, start, num_pages * plan.page_bytes(route))
        views = group_views(memory, plan.destination, plan.block(route))
        return [Slab(view, range(num_pages), 0, piece.end - piece.start) for view in views]
