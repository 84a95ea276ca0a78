"""Finds how much of a prompt is already in the prefix cache.

The cache itself is a table in each pool's allocator, from a key to a page. Pools evict apart from
each other, so a prefix can be skipped only if every pool has what the next token needs: all of the
prefix in a full-attention pool, its last window in a window pool, and a checkpoint at its end in a
state pool.
"""

from typing import NamedTuple

from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.keys import count_known, extend_keys


class CachedPrefix(NamedTuple):
    num_pages: int
    """The pages that computing the prompt here can skip."""
    num_full_attention_pages: int
    """The pages that it could skip if the window and state pools lacked nothing."""


NO_CACHED_PREFIX = CachedPrefix(0, 0)


class PrefixCache:
    def __init__(self, geometry: Geometry, allocators: list[PageAllocator]) -> None:
        self._geometry = geometry
        self._page_size = geometry.page_size
        self._allocators = allocators
        paged = [(index, pool) for index, pool in enumerate(geometry.pools) if not pool.is_state]
        self._full_attention_pools = [index for index, pool in paged if not pool.window]
        self._window_pools = [index for index, pool in paged if pool.window]

    def page_keys(self, sequence: Sequence, num_pages: int) -> list[bytes]:
        """Returns `sequence.keys`, extended to at least `num_pages` keys."""
        return extend_keys(
            sequence.keys, sequence.tokens, num_pages, self._page_size, sequence.salt
        )

    def first_miss(self, sequence: Sequence, pool: int, start_page: int, end_page: int) -> int:
        """Returns the first page in this range that the pool lacks, or the range's end."""
        keys = self.page_keys(sequence, end_page)[start_page:end_page]
        return start_page + count_known(keys, self._allocators[pool].keys)

    def longest_prefix(self, sequence: Sequence) -> CachedPrefix:
        # The prompt's last token is always computed, since it gives the logits.
        longest = (sequence.num_prompt_tokens - 1) // self._page_size
        for pool in self._full_attention_pools:
            longest = self.first_miss(sequence, pool, 0, longest)
        keys = self.page_keys(sequence, longest)[:longest]
        run_lengths = {pool: self._run_lengths(pool, keys) for pool in self._window_pools}
        for num_pages in range(longest, 0, -1):
            has_state = self._has_state(keys[num_pages - 1])
            if has_state and self._has_windows(sequence, num_pages, run_lengths):
                return CachedPrefix(num_pages, longest)
        return CachedPrefix(0, longest)

    def _run_lengths(self, pool: int, keys: list[bytes]) -> list[int]:
        """For each key, counts the consecutive cached pages that end with the key's page."""
        cached_keys = self._allocators[pool].keys
        lengths = []
        length = 0
        for key in keys:
            length = length + 1 if key in cached_keys else 0
            lengths.append(length)
        return lengths

    def _has_state(self, key: bytes) -> bool:
        """A model without a recurrent state needs no checkpoint."""
        pool = self._geometry.state_pool
        return pool is None or key in self._allocators[pool].keys

    def _has_windows(
        self, sequence: Sequence, num_pages: int, run_lengths: dict[int, list[int]]
    ) -> bool:
        """Whether each window pool has all that the sequence would hold after `num_pages`."""
        for pool, lengths in run_lengths.items():
            first = sequence.first_kept_token(self._geometry, pool, num_pages * self._page_size)
            if lengths[num_pages - 1] < num_pages - first // self._page_size:
                return False
        return True
