"""Converts a made-up chunk when a plan is agreed, so that no handoff waits for a compiler.

A GPU's staging kernels are compiled for the two geometries, whatever the pages and the tokens. So
one token between scratch buffers meets every variant, while the real pages stay in use.
"""

import functools
import threading
from collections.abc import Callable, Iterable

from pdmesh.kv.memory import allocate_bytes
from pdmesh.kv_transfer.packer import Packer
from pdmesh.kv_transfer.pages import RankPages
from pdmesh.kv_transfer.plan.pool_plan import Chunk, HeadRoute, PoolPlan

MAX_REMEMBERED_PLANS = 256

Conversion = Callable[[Packer, PoolPlan, Iterable[HeadRoute], Chunk], None]
"""This is `Packer.pack` or `Packer.scatter`."""


class PackerWarmUp:
    """Peers that arrive together take turns, so those that are alike cost one warm-up."""

    def __init__(self, pages: RankPages) -> None:
        self._pages = pages
        self._lock = threading.Lock()
        self._run_once = functools.lru_cache(MAX_REMEMBERED_PLANS)(self._run)

    def pack(self, pool_plan: PoolPlan, routes: Iterable[HeadRoute]) -> None:
        staging_bytes = pool_plan.source_staging_layout.page_bytes
        with self._lock:
            self._run_once(Packer.pack, pool_plan, tuple(routes), staging_bytes)

    def scatter(self, pool_plan: PoolPlan, routes: Iterable[HeadRoute]) -> None:
        staging_bytes = pool_plan.destination_staging_layout.page_bytes
        with self._lock:
            self._run_once(Packer.scatter, pool_plan, tuple(routes), staging_bytes)

    @functools.cached_property
    def _scratch(self) -> RankPages | None:
        return self._pages.scratch()

    def _run(
        self,
        conversion: Conversion,
        pool_plan: PoolPlan,
        routes: tuple[HeadRoute, ...],
        staging_bytes: int,
    ) -> None:
        if not routes or self._scratch is None:
            return
        packer = Packer(self._scratch, allocate_bytes(staging_bytes, self._scratch.device))
        chunk = Chunk(pool_plan.pool, start=0, end=1, source_pages=[0], destination_pages=[0])
        conversion(packer, pool_plan, routes, chunk)
