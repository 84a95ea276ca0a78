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
from pdmesh.runtime.hashing import hash_prompt
from pdmesh.v1.worker_pb2 import WatchCacheRequest, WatchCacheResponse
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from .load_table import Array, LoadTable
from .workers import Replica, WorkerState

RETRY_S = 1.0
MAX_LOOKUPS = 2048
"""Routing looks up at most this many of a prompt's pages, so its time has a bound."""
MAX_KEYS_PER_REPLICA = 1 << 24
MAX_KEYS_PER_PAGE = 2
"""A worker that reports more keys than this for each of its pages is not believed."""


class TokenizedPrompt:
    """A prompt, which is hashed at most once for each page size."""

    def __init__(self, token_ids: Sequence[int], cache_salt: str = "") -> None:
        self.token_ids = token_ids
        self.cache_salt = cache_salt
        self._sampled_keys: dict[int, list[tuple[bytes, int]]] = {}

    def page_keys(self, page_size: int) -> list[bytes]:
        """Returns the prefix cache's key for each whole page."""
        num_pages = len(self.token_ids) // page_size
        return extend_keys([], self.token_ids, num_pages, page_size, self.cache_salt)

    def sampled_keys(self, page_size: int) -> list[tuple[bytes, int]]:
        """Returns evenly spaced pages, last first, each as its key and the token at its end."""
        if page_size not in self._sampled_keys:
            self._sample(self.page_keys(page_size), page_size)
        return self._sampled_keys[page_size]

    async def hash(self, page_size: int) -> None:
        """Does the work of `sampled_keys` without holding up the event loop."""
        self._sample(await hash_prompt(self.token_ids, page_size, self.cache_salt), page_size)

    def _sample(self, keys: list[bytes], page_size: int) -> None:
        stride = 1 + len(keys) // MAX_LOOKUPS
        ends = range(len(keys), 0, -stride)
        self._sampled_keys[page_size] = [(keys[end - 1], end * page_size) for end in ends]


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

    async def prepare(self, prompt: TokenizedPrompt) -> None:
        """Hashes a new prompt for the page sizes in use, so that `cached_tokens` needn't."""
        for page_size in list(self._page_sizes):
            await prompt.hash(page_size)

    def cached_tokens(self, prompt: TokenizedPrompt) -> Array:
        """Returns, by row, the prompt's tokens up to the last of its pages that the replica has.

        Earlier pages needn't be there, since a sliding window doesn't keep them.
        """
        num_rows = len(self._table)
        cached = np.zeros(num_rows, np.int64)
        for page_size in self._page_sizes:
            settled = 0
            for key, num_tokens in prompt.sampled_keys(page_size):
                holders = self._holders.get(key)
                if holders and (new_holders := holders & ~settled):
                    settled |= new_holders
                    cached[_as_mask(new_holders, num_rows)] = num_tokens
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
