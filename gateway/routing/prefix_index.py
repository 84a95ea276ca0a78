"""Which replicas have which pages cached, as their workers report it."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import grpc
import numpy as np

from pdmesh.kv.keys import extend_keys
from pdmesh.v1.worker_pb2 import WatchCacheRequest, WatchCacheResponse
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from .load_table import Array, LoadTable
from .workers import Replica, WorkerState

RETRY_S = 1.0
MAX_KEYS_PER_REPLICA = 1 << 24
MAX_KEYS_PER_PAGE = 2
"""A worker that reports more keys than this for each of its pages is not believed."""


class TokenizedPrompt:
    def __init__(self, token_ids: Sequence[int], cache_salt: str = "") -> None:
        self.token_ids = token_ids
        self._cache_salt = cache_salt

    def page_keys(self, page_size: int) -> list[bytes]:
        """Returns the prefix cache's key for each whole page."""
        num_pages = len(self.token_ids) // page_size
        return extend_keys([], self.token_ids, num_pages, page_size, self._cache_salt)


@dataclass
class _ReplicaCache:
    page_size: int
    keys: set[bytes] = field(default_factory=set)


class PrefixIndex:
    """Maps each page's key to a bit set of the rows that hold it, so one look-up covers all."""

    def __init__(self, table: LoadTable) -> None:
        self._table = table
        self._holders: dict[bytes, int] = {}
        self._caches: dict[Replica, _ReplicaCache] = {}
        self._page_sizes: Counter[int] = Counter()

    def cached_tokens(self, prompt: TokenizedPrompt) -> Array:
        """Returns, by row, the prompt's tokens up to the last of its pages that the replica has.

        Earlier pages needn't be there, since a sliding window doesn't keep them.
        """
        num_rows = len(self._table)
        cached = np.zeros(num_rows, np.int64)
        for page_size in self._page_sizes:
            keys = prompt.page_keys(page_size)
            settled = 0
            for num_pages in range(len(keys), 0, -1):
                holders = self._holders.get(keys[num_pages - 1])
                if holders and (new_holders := holders & ~settled):
                    settled |= new_holders
                    cached[_as_mask(new_holders, num_rows)] = num_pages * page_size
        return cached

    def update(
        self, replica: Replica, added: Iterable[bytes], removed: Iterable[bytes] = ()
    ) -> int:
        """Returns how many keys the replica now has."""
        if replica not in self._caches:
            page_size = replica.worker.page_size
            self._caches[replica] = _ReplicaCache(page_size)
            self._page_sizes[page_size] += 1
        keys = self._caches[replica].keys
        holders = self._holders
        bit = 1 << replica.row
        for key in added:
            keys.add(key)
            holders[key] = holders.get(key, 0) | bit
        for key in keys.intersection(removed):
            keys.remove(key)
            if other_holders := holders.pop(key) ^ bit:
                holders[key] = other_holders
        return len(keys)

    def forget(self, worker: WorkerState) -> None:
        for replica in worker.replicas:
            if cache := self._caches.get(replica):
                self.update(replica, added=(), removed=cache.keys)
                del self._caches[replica]
                self._page_sizes -= Counter([cache.page_size])

    async def watch(self, worker: WorkerState) -> NoReturn:
        """Follows the worker's cache events. Each new call starts again from an empty cache."""
        while True:
            try:
                with contextlib.suppress(grpc.RpcError):
                    call = WorkerStub(worker.remote.channel).WatchCache(WatchCacheRequest())
                    async for changes in call:
                        if not self._apply(worker, changes):
                            call.cancel()
                            break
            finally:
                self.forget(worker)
            await asyncio.sleep(RETRY_S)

    def _apply(self, worker: WorkerState, changes: WatchCacheResponse) -> bool:
        """Returns False if the worker claims more than it can hold."""
        if changes.replica >= len(worker.replicas) or not worker.info.geometries:
            return False
        num_keys = self.update(worker.replicas[changes.replica], changes.added, changes.removed)
        return num_keys <= min(MAX_KEYS_PER_REPLICA, MAX_KEYS_PER_PAGE * worker.status.pages_total)


def _as_mask(bit_set: int, num_rows: int) -> Array:
    packed = np.frombuffer(bit_set.to_bytes(num_rows // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed, count=num_rows, bitorder="little").view(bool)
