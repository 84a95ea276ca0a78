"""Which replicas have which pages cached, as their workers report it."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NoReturn

import grpc

from pdmesh.kv.prefix import extend_keys
from pdmesh.v1.worker_pb2 import WatchCacheRequest, WatchCacheResponse
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from .members import Member, Seat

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

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._seats: dict[int, Seat] = {}
        self._known: dict[Seat, tuple[int, int, set[bytes]]] = {}
        """Its bit, its page size and its keys."""
        self._page_sizes: Counter[int] = Counter()

    def cached_tokens(self, prompt: Prompt) -> dict[Seat, int]:
        """Up to each replica's last known page. A window's earlier pages needn't be there."""
        found: dict[Seat, int] = {}
        for page_size in self._page_sizes:
            keys, seen = prompt.keys(page_size), 0
            for count in range(len(keys), 0, -1):
                fresh = self._holders.get(keys[count - 1], 0) & ~seen
                seen |= fresh
                while fresh:
                    bit = fresh.bit_length() - 1
                    found[self._seats[bit]] = count * page_size
                    fresh ^= 1 << bit
        return found

    def update(self, seat: Seat, added: Iterable[bytes], removed: Iterable[bytes] = ()) -> int:
        """Returns how many keys the replica now has."""
        if seat not in self._known:
            bit = next(bit for bit in itertools.count() if bit not in self._seats)
            page_size = seat.member.record.info.geometries[0].page_size
            self._seats[bit], self._known[seat] = seat, (bit, page_size, set())
            self._page_sizes[page_size] += 1
        (bit, _, keys), holders = self._known[seat], self._holders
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
            bit, page_size, keys = self._known[seat]
            self.update(seat, (), keys)
            del self._seats[bit], self._known[seat]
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
