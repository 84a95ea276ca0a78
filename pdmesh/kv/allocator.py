"""Tracks who holds each page of a pool. Free + in use + cached + quarantined = total, always."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, KeysView

ALLOWANCE_GROWTH = 4
"""The allowance grows by this many pages for each that was evicted early and computed again."""


class PageAllocator:
    """Hands out one pool's pages, lowest first, which keeps runs of consecutive pages long.

    It is also the pool's prefix cache. A page that is remembered under a key is never written
    again, so several sequences may hold it. When none does, the page stays cached until an
    allocation finds no free page.

    On a CPU a page takes memory only once it has been used. So before the allocator uses a page
    for the first time, it evicts the cached pages beyond its *allowance*. The allowance grows when
    such pages turn out to be wanted again.
    """

    def __init__(self, num_pages: int, allowance: int | None = None) -> None:
        self.total = num_pages
        self._allowance = num_pages if allowance is None else allowance
        self._peak_pages_used = 0
        """The lowest pages go first, so this is also the number of pages that take memory."""
        self._evicted_early: OrderedDict[bytes, None] = OrderedDict()
        """The keys that were last evicted to keep within the allowance, oldest first."""
        self.on_key: Callable[[bytes, bool], None] = lambda key, is_known: None
        """Is called with True for a key that is remembered, and False for one that is forgotten."""
        self._free = list(range(num_pages))  # This is a heap.
        self._ref_counts: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()
        """The remembered pages that nobody holds, least recently used first."""
        self._quarantined: set[int] = set()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def quarantined(self) -> int:
        return len(self._quarantined)

    @property
    def quarantined_pages(self) -> frozenset[int]:
        return frozenset(self._quarantined)

    @property
    def available(self) -> int:
        return self.free + self.cached

    @property
    def keys(self) -> KeysView[bytes]:
        return self._page_of.keys()

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise ValueError(f"{count} pages were asked for, and {self.available} are free")
        while self.free < count:
            self._evict_oldest()
        while self.cached > self._allowance and self._needs_new_memory(count):
            self._evicted_early[self._evict_oldest()] = None
            if len(self._evicted_early) > self.total:
                self._evicted_early.popitem(last=False)
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._peak_pages_used = max(self._peak_pages_used, self.total - self.free)
        self._ref_counts.update(pages)
        return pages

    def _needs_new_memory(self, count: int) -> bool:
        return self.total - self.free + count > self._peak_pages_used

    def _evict_oldest(self) -> bytes:
        """Frees the least recently used cached page, and returns its key."""
        return self._forget(next(iter(self._cached)))

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            other_holders = self._ref_counts.pop(page) - 1
            if other_holders:
                self._ref_counts[page] = other_holders
            elif page in self._key_of:
                self._cached[page] = None
            else:
                heapq.heappush(self._free, page)

    def remember(self, page: int, key: bytes) -> None:
        """Adds a held page to the prefix cache, unless the page or the key is already there."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key] = page
            self._key_of[page] = key
            self.on_key(key, True)
            if key in self._evicted_early:
                del self._evicted_early[key]
                self._allowance += ALLOWANCE_GROWTH

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the pages that are remembered under these keys, and adds a holder to each."""
        pages = [self._page_of[key] for key in keys]
        for page in pages:
            self._cached.pop(page, None)
        self._ref_counts.update(pages)
        return pages

    def forget(self, keys: Iterable[bytes]) -> None:
        """Takes these keys out of the prefix cache. Pages that are held stay with their holders."""
        for key in keys:
            if key in self._page_of:
                self._forget(self._page_of[key])

    def flush(self) -> None:
        self.forget(list(self._page_of))

    def _forget(self, page: int) -> bytes:
        key = self._key_of.pop(page)
        del self._page_of[key]
        if page in self._cached:
            del self._cached[page]
            heapq.heappush(self._free, page)
        self.on_key(key, False)
        return key

    def quarantine(self, pages: Iterable[int]) -> None:
        """Takes pages from their one holder without freeing them: a read may still land there."""
        for page in pages:
            self._ref_counts.pop(page)
            self._quarantined.add(page)

    def lift_quarantine(self, pages: Iterable[int]) -> None:
        """Frees quarantined pages. Call it only when their read has really ended."""
        for page in pages:
            self._quarantined.remove(page)
            heapq.heappush(self._free, page)
