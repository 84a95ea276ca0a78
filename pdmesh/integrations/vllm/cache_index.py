"""Follows vLLM's prefix cache under pdmesh's own keys, which are what the gateways route by.

Its cost follows the blocks that requests take and give back, and not the size of the pool.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from pdmesh.kv.keys import extend_keys


class CacheIndex:
    def __init__(self, block_pool: Any, page_size: int, block_size: int) -> None:
        """`block_size` is that of the group whose blocks stand for the pages."""
        self._pool = block_pool
        self._page_size = page_size
        self._blocks_per_page = page_size // block_size
        self._entries: dict[int, tuple[object, bytes]] = {}
        """vLLM's hash and pdmesh's key, for each cached block that ends a page."""
        self._copies: Counter[bytes] = Counter()
        """Requests that compute the same prefix at once each cache a block for it."""
        self._idle: set[int] = set()
        """The cached blocks that no request holds."""
        self._changes: list[tuple[bytes, bool]] = []

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def take_changes(self) -> list[tuple[bytes, bool]]:
        if self._entries and not len(self._pool.cached_block_hash_to_block):
            self._forget_all()  # One of vLLM's own clients has reset the cache.
        changes = self._changes
        self._changes = []
        return changes

    def on_computed(
        self, keys: list[bytes], tokens: Sequence[int], salt: str, block_ids: Sequence[int]
    ) -> None:
        """Notes those of a request's blocks that vLLM has cached. `keys` is extended in place."""
        last_blocks = block_ids[self._blocks_per_page - 1 :: self._blocks_per_page]
        num_pages = min(len(last_blocks), len(tokens) // self._page_size)
        extend_keys(keys, tokens, num_pages, self._page_size, salt)
        for block_id, key in zip(last_blocks, keys, strict=False):
            block_hash = self._pool.blocks[block_id].block_hash
            if block_hash is None or block_id in self._entries:
                continue
            self._entries[block_id] = block_hash, key
            self._copies[key] += 1
            if self._copies[key] == 1:
                self._changes.append((key, True))

    def on_taken(self, block_ids: Iterable[int]) -> None:
        """A request now holds these blocks: as a cache hit, or emptied for other tokens."""
        for block_id in block_ids:
            self._idle.discard(block_id)
            entry = self._entries.get(block_id)
            if entry and entry[0] != self._pool.blocks[block_id].block_hash:
                self._forget(block_id)

    def on_freed(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            block = self._pool.blocks[block_id]
            if block.ref_cnt == 0 and block.block_hash is not None:
                self._idle.add(block_id)

    def evict(self, block_ids: set[int]) -> None:
        """Takes these blocks out of the cache. Any that are held stay with their holders."""
        self._pool.evict_blocks(block_ids)
        self._idle -= block_ids
        for block_id in block_ids & self._entries.keys():
            self._forget(block_id)

    def flush(self) -> None:
        """vLLM's own reset would refuse while any request runs."""
        cached = {block.block_id for block in self._pool.blocks if block.block_hash is not None}
        self._pool.evict_blocks(cached)
        self._forget_all()

    def _forget_all(self) -> None:
        self._idle.clear()
        for block_id in list(self._entries):
            self._forget(block_id)

    def _forget(self, block_id: int) -> None:
        _, key = self._entries.pop(block_id)
        self._copies[key] -= 1
        if not self._copies[key]:
            del self._copies[key]
            self._changes.append((key, False))
