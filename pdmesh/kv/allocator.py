"""Who holds each page. Free + in use + cached + quarantined = total, always."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, KeysView

ALLOWANCE_GROWTH = 4
"""Pages, for each that was evicted early and then made again."""


class PageAllocator:
    """One pool's pages. The lowest go first, which keeps runs long.

    A page that is remembered under a key is never written again, so several may hold it.
    When none does it stays cached, until there is no free page left to take instead.

    On a CPU a page takes memory only once it is used. Rather than use a new one, the allocator
    evicts those that are cached beyond an allowance. That grows when they turn out to be wanted.
    """

    def __init__(self, num_pages: int, allowance: int | None = None) -> None:
        self.total = num_pages
        self._allowance = num_pages if allowance is None else allowance
        self._most_used = 0
        self._evicted: OrderedDict[bytes, None] = OrderedDict()
        self.on_key: Callable[[bytes, bool], None] = lambda key, is_known: None
        """Is told of each key that is remembered or forgotten."""
        self._free = list(range(num_pages))
        self._holders: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()  # Longest unused first.
        self._quarantined: set[int] = set()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def quarantined(self) -> int:
        return len(self._quarantined)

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
            self._forget(next(iter(self._cached)))
        while self.cached > self._allowance and self.total - self.free + count > self._most_used:
            self._evicted[self._forget(next(iter(self._cached)))] = None
            if len(self._evicted) > self.total:
                self._evicted.popitem(last=False)
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._most_used = max(self._most_used, self.total - self.free)
        self._holders.update(pages)
        return pages

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if others := self._holders.pop(page) - 1:
                self._holders[page] = others
            elif page in self._key_of:
                self._cached[page] = None
            else:
                heapq.heappush(self._free, page)

    def remember(self, page: int, key: bytes) -> None:
        """Offers a held page to others, unless they already have one for this key."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key
            self.on_key(key, True)
            if key in self._evicted:
                del self._evicted[key]
                self._allowance += ALLOWANCE_GROWTH

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """Holds the pages that are remembered under these keys."""
        pages = [self._page_of[key] for key in keys]
        for page in pages:
            self._cached.pop(page, None)
        self._holders.update(pages)
        return pages

    def flush(self) -> None:
        """Forgets every key. Pages that are held stay with their holders."""
        for page in list(self._key_of):
            self._forget(page)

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
            self._holders.pop(page)
            self._quarantined.add(page)

    def lift_quarantine(self, pages: Iterable[int]) -> None:
        """Only the real end of the read may call this."""
        for page in pages:
            self._quarantined.remove(page)
            heapq.heappush(self._free, page)
