"""Decides when a replica may start reading a chunk from one peer, and gives it its staging.

A peer that hangs ties up the chunks that have started, so those are few: one direct chunk, or two
staged ones. The second waits on the ranks, and follows the first on the wire without a gap.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from pdmesh.kv_transfer.protocol.peer_quota import PEER_SHARE
from pdmesh.kv_transfer.protocol.receiver import MAX_STAGED_READS
from pdmesh.kv_transfer.staging import StagingAllocator


@dataclass(eq=False)
class ReadTurn:
    is_staged: bool
    staging_offset: int = 0
    duration_s: float = 0.0
    """Once the turn has ended, this is its time, less that spent behind the turn before it."""
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)


class ReadTurns:
    """First come, first served."""

    def __init__(self, staging: StagingAllocator, peer: str) -> None:
        self._staging = staging
        self._peer = peer
        self._next_in_line = asyncio.Lock()
        self._started: list[ReadTurn] = []
        self._last_ended_at = 0.0

    @contextlib.asynccontextmanager
    async def take(self, is_staged: bool, staging_bytes: int) -> AsyncIterator[ReadTurn]:
        """Waits for a turn and for its staging. Leave it only once its read has really ended."""
        turn = ReadTurn(is_staged)
        async with self._next_in_line:
            while self._started and not self._may_read_ahead(turn, staging_bytes):
                endings = [other.ended for other in self._started]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if staging_bytes:
                turn.staging_offset = await self._staging.acquire(staging_bytes, self._peer)
            self._started.append(turn)
        started_at = time.monotonic()
        try:
            yield turn
        finally:
            now = time.monotonic()
            turn.duration_s = now - max(started_at, self._last_ended_at)
            self._last_ended_at = now
            if staging_bytes:
                self._staging.release(turn.staging_offset)
            self._started.remove(turn)
            turn.ended.set_result(None)

    def _may_read_ahead(self, turn: ReadTurn, staging_bytes: int) -> bool:
        """Reading ahead leaves half of the staging buffer free, for other peers' first chunks."""
        turns = [*self._started, turn]
        if len(turns) > MAX_STAGED_READS or not all(each.is_staged for each in turns):
            return False
        staging = self._staging
        wanted_bytes = staging.bytes_in_use + staging_bytes
        return not staging_bytes or wanted_bytes <= PEER_SHARE * staging.num_bytes
