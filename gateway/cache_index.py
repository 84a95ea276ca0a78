"""Which replicas have which pages cached, as their workers report it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NoReturn

import grpc
import numpy as np

from pdmesh.kv.prefix import extend_keys
from pdmesh.v1.worker_pb2 import WatchCacheRequest, WatchCacheResponse
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from .members import Member, Seat
from .seats import Numbers, SeatTable

RETRY_S = 1.0
MAX_CACHE_KEYS = 1 << 24


class Prompt:
    def __init__(self, token_ids: Sequence[int], salt: str = "") -> None:
        self.token_ids = token_ids
        self._salt = salt

    def keys(self, page_size: int) -> list[bytes]:
        count = len(self.token_ids) // page_size
        return extend_keys([], self.token_ids, count, page_size, self._salt)


class CacheIndex:
    """Each key has a number with a bit for each holder, so one look-up serves a whole fleet."""

    def __init__(self, table: SeatTable) -> None:
        self._table = table
        self._holders: dict[bytes, int] = {}
        self._known: dict[Seat, tuple[int, set[bytes]]] = {}
        """Its page size and its keys."""
        self._page_sizes: Counter[int] = Counter()

    def cached_tokens(self, prompt: Prompt) -> Numbers:
        """By row, up to its last known page. A window's earlier pages needn't be there."""
        found = np.zeros(size := len(self._table), np.int64)
        for page_size in self._page_sizes:
            keys, seen = prompt.keys(page_size), 0
            for count in range(len(keys), 0, -1):
                if (holders := self._holders.get(keys[count - 1])) and (fresh := holders & ~seen):
                    seen |= fresh
                    packed = np.frombuffer(fresh.to_bytes(size // 8 + 1, "little"), np.uint8)
                    are_fresh = np.unpackbits(packed, count=size, bitorder="little").view(bool)
                    found[are_fresh] = count * page_size
        return found

    def update(self, seat: Seat, added: Iterable[bytes], removed: Iterable[bytes] = ()) -> int:
        """Returns how many keys the replica now has."""
        if seat not in self._known:
            page_size = seat.member.record.info.geometries[0].page_size
            self._known[seat] = page_size, set()
            self._page_sizes[page_size] += 1
        bit, keys, holders = seat.row, self._known[seat][1], self._holders
        for key in added:
            keys.add(key)
            holders[key] = holders.get(key, 0) | 1 << bit
        for key in keys.intersection(removed):
            keys.remove(key)
            if others := holders.pop(key) ^ 1 << bit:
                holders[key] = others
        return len(keys)

    def forget(self, member: Member) -> None:
        for seat in filter(self._known.__contains__, member.seats):
            page_size, keys = self._known[seat]
            self.update(seat, (), keys)
            del self._known[seat]
            self._page_sizes -= Counter([page_size])

    async def watch(self, member: Member) -> NoReturn:
        while True:
            try:
                with contextlib.suppress(grpc.RpcError):
                    call = WorkerStub(member.contact.channel).WatchCache(WatchCacheRequest())
                    async for changes in call:
                        if not self._apply(member, changes):
                            call.cancel()
                            break
            finally:
                self.forget(member)
            await asyncio.sleep(RETRY_S)

    def _apply(self, member: Member, changes: WatchCacheResponse) -> bool:
        """False if the worker claims more than it can hold."""
        if changes.replica >= len(member.seats) or not member.record.info.geometries:
            return False
        count = self.update(member.seats[changes.replica], changes.added, changes.removed)
        return count <= min(MAX_CACHE_KEYS, 2 * member.record.status.pages_total)
