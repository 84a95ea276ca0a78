"""Owns the admitted sequences' page tables: it allocates, shares, caches and frees their pages.

A full-attention pool is overcommitted: it is filled as sequences grow, and can run out. A
sequence's need of a window or state pool has a bound, so the sequence reserves that number of
pages at admission, and is never short of them.

A `pool` is an index into the geometry's pools. A state pool's pages are called slots.
"""

from dataclasses import dataclass, field

from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.limits import SchedulerLimits, window_pages
from pdmesh.engine.scheduler.prefix_cache import NO_CACHED_PREFIX, CachedPrefix, PrefixCache
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.spans import NO_PAGE, StateCheckpoint, TokenSpan


@dataclass
class _Allocation:
    """What the manager knows of an admitted sequence, beside the page tables in `pages`."""

    first_held_page: list[int]
    """For each pool, the first entry of the page table that hasn't left the window."""
    num_reserved: list[int]
    """For each pool, the pages that the sequence has reserved."""
    branch_position: int
    """Where the prompt branches off from the cached KV. A state checkpoint there would have let
    the sequence skip that far, so it takes one for the next prompt that branches there."""
    num_offered_pages: int = 0
    """How many of the first pages have been offered to the prefix cache."""
    restore_slot: int | None = None
    """The cached checkpoint that the first step takes its state from."""
    checkpoints: list[StateCheckpoint] = field(default_factory=list)
    """The checkpoints that the current step writes."""


class KvCacheManager:
    def __init__(self, geometry: Geometry, limits: SchedulerLimits) -> None:
        self.allocators = [PageAllocator(n, limits.cache_allowance) for n in limits.pool_pages]
        self._geometry = geometry
        self.limits = limits
        self._page_size = geometry.page_size
        self._pools = geometry.pools
        self._paged_pools = [index for index, pool in enumerate(self._pools) if not pool.is_state]
        self._window_pools = [pool for pool in self._paged_pools if self._pools[pool].window]
        self._state_pool = geometry.state_pool
        self._prefix_cache = PrefixCache(geometry, self.allocators)
        self._total_reserved = [0] * len(self._pools)
        self._allocations: dict[Sequence, _Allocation] = {}

    def pages_to_reserve(self, sequence: Sequence) -> list[int]:
        """Returns a number for each pool, which is zero for a full-attention pool."""
        counts = [0] * len(self._pools)
        for pool in self._window_pools:
            counts[pool] = self._window_pages_to_reserve(sequence, pool)
        if self._state_pool is not None:
            # Until a received sequence runs, it needs only the slot that its state lands in.
            is_received = sequence.kind is RequestKind.RECEIVED
            counts[self._state_pool] = 1 if is_received else self.limits.slots_per_request
        return counts

    def _window_pages_to_reserve(self, sequence: Sequence, pool: int) -> int:
        geometry = self._geometry
        window = self._pools[pool].window
        chunk_tokens = max(1, min(self.limits.chunk_tokens, sequence.prompt_tokens_pending))
        first_kept = sequence.first_kept_token(geometry, pool, sequence.num_prompt_tokens)
        kept_before_window = sequence.num_prompt_tokens - first_kept - (window - 1)
        most_pages = window_pages(
            geometry, window, max(chunk_tokens, kept_before_window), self.limits.max_draft_tokens
        )
        return min(most_pages, geometry.pages_for(sequence.max_cached_tokens))

    def _can_reserve(self, pool: int, num_pages: int) -> bool:
        allocator = self.allocators[pool]
        return self._total_reserved[pool] + num_pages + allocator.quarantined <= allocator.total

    def _set_reserved(self, allocation: _Allocation, pool: int, num_pages: int) -> None:
        self._total_reserved[pool] += num_pages - allocation.num_reserved[pool]
        allocation.num_reserved[pool] = num_pages

    def cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        """A scored prompt skips nothing, since it needs the logits at each of its tokens."""
        if not self.limits.prefix_cache or sequence.is_scored:
            return NO_CACHED_PREFIX
        return self._prefix_cache.longest_prefix(sequence)

    def count_cached_tokens(self, sequence: Sequence) -> int:
        return self.cached_prefix(sequence).num_pages * self._page_size

    def share_prefix(self, sequence: Sequence, other: Sequence, num_tokens: int) -> bool:
        """Whether `sequence` could skip this many tokens, once `other` has computed its own."""
        num_pages = self._geometry.pages_for(num_tokens)
        shorter = min(sequence.num_prompt_tokens - 1, other.num_prompt_tokens)
        can_skip = self.limits.prefix_cache and not sequence.is_scored
        if not can_skip or num_pages * self._page_size > shorter:
            return False
        keys = self._prefix_cache.page_keys(sequence, num_pages)
        other_keys = self._prefix_cache.page_keys(other, num_pages)
        return keys[num_pages - 1] == other_keys[num_pages - 1]

    def admit(self, sequence: Sequence, headroom_pages: int) -> bool:
        """Gives a sequence the pages for its prompt, or returns False and gives it nothing.

        `headroom_pages` must be left in a full-attention pool, for other sequences to grow in.
        """
        to_reserve = self.pages_to_reserve(sequence)
        if not all(self._can_reserve(pool, count) for pool, count in enumerate(to_reserve)):
            return False
        is_received = sequence.kind is RequestKind.RECEIVED
        prefix = NO_CACHED_PREFIX if is_received else self.cached_prefix(sequence)
        num_cached = prefix.num_pages * self._page_size
        # The sequence's first step on this worker will start at this token.
        start = (
            sequence.num_prompt_tokens if is_received else max(sequence.num_computed, num_cached)
        )
        allocation = self._share_cached_pages(sequence, prefix, start)
        first_missing_tokens = [len(pages) * self._page_size for pages in sequence.pages]

        # A prompt that is computed here gets its window pages a chunk at a time.
        end = min(sequence.num_prompt_tokens + 1, sequence.max_cached_tokens)
        if not self.allocate_pages(sequence, end, headroom_pages, with_windows=is_received):
            self.free(sequence)
            return False
        if self._state_pool is not None:
            slots = self.allocators[self._state_pool]
            if prefix.num_pages:
                (allocation.restore_slot,) = slots.share([sequence.keys[prefix.num_pages - 1]])
            sequence.pages[self._state_pool] = slots.allocate(1)
        for pool, count in enumerate(to_reserve):
            self._set_reserved(allocation, pool, count)
        if is_received:
            sequence.from_tokens = first_missing_tokens
        else:
            sequence.num_computed = start
            sequence.num_cached = num_cached
        return True

    def _share_cached_pages(
        self, sequence: Sequence, prefix: CachedPrefix, start: int
    ) -> _Allocation:
        """Starts the sequence's page tables with the pages that the prefix cache has for it."""
        allocation = self._allocations[sequence] = _Allocation(
            first_held_page=[0] * len(self._pools),
            num_reserved=[0] * len(self._pools),
            branch_position=prefix.num_full_attention_pages * self._page_size,
        )
        sequence.pages = [[] for _ in self._pools]
        for pool in self._paged_pools:
            first_page = sequence.first_kept_token(self._geometry, pool, start) // self._page_size
            end_page = prefix.num_pages
            if sequence.kind is RequestKind.RECEIVED and self.limits.prefix_cache:
                # A handoff fills each pool from its own first miss, so the pools needn't agree.
                prompt_pages = sequence.num_prompt_tokens // self._page_size
                end_page = self._prefix_cache.first_miss(sequence, pool, first_page, prompt_pages)
            shared = self.allocators[pool].share(sequence.keys[first_page:end_page])
            sequence.pages[pool] = [NO_PAGE] * first_page + shared
            allocation.first_held_page[pool] = first_page
        return allocation

    def reserve_checkpoint_slots(self, sequence: Sequence) -> None:
        """Lets a received sequence take checkpoints, unless the slots for them are quarantined."""
        num_slots = self.limits.slots_per_request
        if self._state_pool is not None and self._can_reserve(self._state_pool, num_slots - 1):
            self._set_reserved(self._allocations[sequence], self._state_pool, num_slots)

    def allocate_pages(
        self, sequence: Sequence, end: int, headroom_pages: int = 0, with_windows: bool = True
    ) -> bool:
        """Adds the pages that a sequence lacks for its tokens before `end`: all, or none."""
        num_pages = -(-end // self._page_size)
        missing_by_pool = {}
        for pool in self._paged_pools:
            num_missing = num_pages - len(sequence.pages[pool])
            if num_missing <= 0:
                continue
            if self._pools[pool].window:
                if not with_windows:
                    continue
            elif self.allocators[pool].available < num_missing + headroom_pages:
                return False
            missing_by_pool[pool] = num_missing
        for pool, num_missing in missing_by_pool.items():
            sequence.pages[pool] += self.allocators[pool].allocate(num_missing)
        return True

    def begin_step(self, sequence: Sequence, end: int, num_draft_tokens: int) -> TokenSpan:
        """Returns the token span of a sequence's next step. `advance` or `free` must follow."""
        allocation = self._allocations[sequence]
        start = sequence.num_computed
        end += num_draft_tokens
        if self._state_pool is not None and self.limits.prefix_cache:
            positions = self._choose_checkpoints(allocation, self._state_pool, start, end)
            slots = self.allocators[self._state_pool].allocate(len(positions))
            allocation.checkpoints = list(map(StateCheckpoint, positions, slots))
        is_prompt = start < sequence.num_prompt_tokens
        return TokenSpan(
            start,
            end,
            sequence.pages,
            is_prompt,
            num_draft_tokens,
            allocation.restore_slot,
            allocation.checkpoints,
        )

    def _choose_checkpoints(
        self, allocation: _Allocation, state_pool: int, start: int, end: int
    ) -> list[int]:
        """Returns positions in the step: the one at the branch first, and then the latest."""
        interval = self.limits.track_interval
        num_spare_slots = allocation.num_reserved[state_pool] - 1  # One has the running state.
        if allocation.restore_slot is not None:
            num_spare_slots -= 1
        candidates = list(range(end // interval * interval, start, -interval))
        at_branch = allocation.branch_position // interval * interval
        if at_branch in candidates:
            candidates.remove(at_branch)
            candidates.insert(0, at_branch)
        return sorted(candidates[:num_spare_slots])

    def is_near_checkpoint(self, position: int) -> bool:
        """Whether a checkpoint may be taken after this many tokens, or after one more."""
        if self._state_pool is None or not self.limits.prefix_cache:
            return False
        interval = self.limits.track_interval
        return position % interval == 0 or (position + 1) % interval == 0

    def advance(self, sequence: Sequence) -> None:
        """Caches what a sequence has now computed, and frees the pages that have left a window."""
        allocation = self._allocations[sequence]
        num_full_pages = sequence.num_computed // self._page_size
        if self.limits.prefix_cache and num_full_pages > allocation.num_offered_pages:
            self._cache_pages(sequence, allocation, num_full_pages)
        if self._state_pool is not None:
            slots = self.allocators[self._state_pool]
            for position, slot in allocation.checkpoints:
                if position <= sequence.num_computed:  # Or it follows a rejected draft token.
                    slots.remember(slot, sequence.keys[position // self._page_size - 1])
            self._release_checkpoints(allocation, slots)
        for pool in self._window_pools:
            self._slide_window(sequence, allocation, pool)

    def _cache_pages(self, sequence: Sequence, allocation: _Allocation, end_page: int) -> None:
        keys = self._prefix_cache.page_keys(sequence, end_page)
        for pool in self._paged_pools:
            start_page = max(allocation.num_offered_pages, allocation.first_held_page[pool])
            for index in range(start_page, end_page):
                self.allocators[pool].remember(sequence.pages[pool][index], keys[index])
        allocation.num_offered_pages = end_page

    def _slide_window(self, sequence: Sequence, allocation: _Allocation, pool: int) -> None:
        first_kept = sequence.first_kept_token(self._geometry, pool, sequence.num_computed)
        start_page = allocation.first_held_page[pool]
        end_page = first_kept // self._page_size
        page_table = sequence.pages[pool]
        self.allocators[pool].release(page_table[start_page:end_page])
        page_table[start_page:end_page] = [NO_PAGE] * (end_page - start_page)
        allocation.first_held_page[pool] = end_page
        self._set_reserved(allocation, pool, self._window_pages_to_reserve(sequence, pool))

    @staticmethod
    def _release_checkpoints(allocation: _Allocation, slots: PageAllocator) -> None:
        slots.release(slot for _, slot in allocation.checkpoints)
        allocation.checkpoints = []
        if allocation.restore_slot is not None:
            slots.release([allocation.restore_slot])
            allocation.restore_slot = None

    def uncache(self, sequence: Sequence) -> None:
        """Has every pool forget the sequence's prefix, with any part that it only shares."""
        for allocator in self.allocators:
            allocator.forget(sequence.keys)

    def quarantine(self, sequence: Sequence, pool: int, pages: list[int]) -> None:
        """Takes these pages out of the sequence's page table, so that `free` leaves them alone."""
        self.allocators[pool].quarantine(pages)
        quarantined = set(pages)
        sequence.pages[pool] = [
            NO_PAGE if page in quarantined else page for page in sequence.pages[pool]
        ]

    def free(self, sequence: Sequence) -> None:
        allocation = self._allocations.pop(sequence)
        if self._state_pool is not None:
            self._release_checkpoints(allocation, self.allocators[self._state_pool])
        for pool, allocator in enumerate(self.allocators):
            # The last page goes first, so that a prefix's end is evicted before its start.
            # The end is of no use without the start.
            allocator.release(page for page in reversed(sequence.pages[pool]) if page != NO_PAGE)
            self._set_reserved(allocation, pool, 0)
        sequence.pages = []
