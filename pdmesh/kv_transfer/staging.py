"""Allocates space in a staging buffer. A replica's ranks all use the same offsets in theirs."""

import asyncio
from dataclasses import dataclass

from pdmesh.kv_transfer.protocol.peer_quota import PEER_SHARE


@dataclass(frozen=True, eq=False)
class _Claim:
    num_bytes: int
    peer: str
    offset: asyncio.Future[int]


class StagingAllocator:
    """First come, first served. A peer may hold half of the buffer, or one claim of any size."""

    def __init__(self, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self._waiting: list[_Claim] = []
        self._held: dict[int, _Claim] = {}
        """The granted claims, by offset."""

    @property
    def bytes_in_use(self) -> int:
        return sum(claim.num_bytes for claim in self._held.values())

    async def acquire(self, num_bytes: int, peer: str) -> int:
        """Waits for room, and returns its offset."""
        if not 0 < num_bytes <= self.num_bytes:
            raise ValueError(f"{num_bytes} bytes can't be staged in {self.num_bytes}")
        claim = _Claim(num_bytes, peer, asyncio.Future())
        self._waiting.append(claim)
        self._grant_waiting()
        try:
            return await claim.offset
        except asyncio.CancelledError:
            if not claim.offset.cancelled():  # It was granted just as its caller was cancelled.
                del self._held[claim.offset.result()]
            self._grant_waiting()
            raise

    def release(self, offset: int) -> None:
        del self._held[offset]
        self._grant_waiting()

    def _grant_waiting(self) -> None:
        for claim in self._waiting:
            if claim.offset.done() or self._exceeds_quota(claim):
                continue
            offset = self._find_room(claim.num_bytes)
            if offset is None:
                break
            self._held[offset] = claim
            claim.offset.set_result(offset)
        self._waiting = [claim for claim in self._waiting if not claim.offset.done()]

    def _exceeds_quota(self, claim: _Claim) -> bool:
        held = sum(other.num_bytes for other in self._held.values() if other.peer == claim.peer)
        return held > 0 and held + claim.num_bytes > PEER_SHARE * self.num_bytes

    def _find_room(self, num_bytes: int) -> int | None:
        """Returns the lowest offset at which this many bytes are free."""
        start = 0
        for offset in sorted(self._held):
            if offset - start >= num_bytes:
                break
            start = offset + self._held[offset].num_bytes
        return start if start + num_bytes <= self.num_bytes else None
