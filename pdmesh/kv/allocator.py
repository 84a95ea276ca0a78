"""Who holds each page. Free + in use + cached + quarantined = total, always."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, KeysView


class PageAllocator:
    """One pool's pages. The lowest go first, which keeps runs long.

    A page that is remembered under a key is never written again, so several may hold it.
    When none does it stays cached, until there is no free page left to take instead.
    """

    def __init__(self, num_pages: int) -> None:
        self.total = num_pages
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
        pages = [heapq.heappop(self._free) for _ in range(count)]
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

    def _forget(self, page: int) -> None:
        key = self._key_of.pop(page)
        del self._page_of[key]
        if page in self._cached:
            del self._cached[page]
            heapq.heappush(self._free, page)
        self.on_key(key, False)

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
