"""Keeps a handoff's reads from delaying tokens, on a decode worker that computes on a CPU.

There a read takes cores from the running requests, and a page's first use costs more than its
copy. On a GPU neither is so, and reads are not paced.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pdmesh.kv.geometry import Geometry
from pdmesh.kv.spans import NO_PAGE, PageTable
from pdmesh.kv_transfer.interface import TransferRank
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan
from pdmesh.rpc.ranks import wait_for_all

MIN_SLICE_BYTES = 2 << 20
MAX_SLICES = 16
PAUSE_S = 0.025
PREFAULT_BYTES = 4 << 20
"""How much memory is faulted in between two checks that the cores are still idle."""


class ReadPacer:
    """Reads each chunk whole, and at once."""

    def prefaulting(self, pages: PageTable) -> contextlib.AbstractContextManager[None]:
        """Surrounds a handoff into these pages."""
        return contextlib.nullcontext()

    def next_slice(
        self, pool_plan: PoolPlan, unread: Chunk, chunk_bytes: int
    ) -> tuple[Chunk, Chunk | None]:
        """Splits the unread part of a chunk that can wait into what to read now, and the rest."""
        return unread, None

    async def pause(self, next_message: asyncio.Future[Any]) -> None:
        """Waits between two slices, but not beyond the prefill worker's next message."""


class CpuReadPacer(ReadPacer):
    """Spreads a read over several steps while requests run, and faults pages in while none does."""

    def __init__(
        self, ranks: Sequence[TransferRank], geometry: Geometry, is_decoding: Callable[[], bool]
    ) -> None:
        self._ranks = ranks
        self._page_bytes = [geometry.pool_page_bytes(pool) for pool in geometry.pools]
        self._is_decoding = is_decoding
        self._num_resident = [0] * len(geometry.pools)
        """The pages faulted in, by pool. Pages are handed out lowest first, so a count suffices."""

    @contextlib.contextmanager
    def prefaulting(self, pages: PageTable) -> Iterator[None]:
        """Left to the last read, page faults would come between the first and second tokens."""
        task = asyncio.create_task(self._prefault(pages))
        try:
            yield
        finally:
            task.cancel()

    async def _prefault(self, pages: PageTable) -> None:
        for pool, pool_pages in enumerate(pages):
            num_wanted = max(pool_pages, default=NO_PAGE) + 1
            pages_at_once = max(1, PREFAULT_BYTES // self._page_bytes[pool])
            while self._num_resident[pool] < num_wanted and not self._is_decoding():
                start = self._num_resident[pool]
                end = min(num_wanted, start + pages_at_once)
                self._num_resident[pool] = end
                await wait_for_all(rank.prefault(pool, start, end) for rank in self._ranks)

    def next_slice(
        self, pool_plan: PoolPlan, unread: Chunk, chunk_bytes: int
    ) -> tuple[Chunk, Chunk | None]:
        if not self._is_decoding():
            return unread, None
        return pool_plan.split(unread, max(MIN_SLICE_BYTES, chunk_bytes // MAX_SLICES))

    async def pause(self, next_message: asyncio.Future[Any]) -> None:
        if self._is_decoding():
            await asyncio.wait([next_message], timeout=PAUSE_S)
