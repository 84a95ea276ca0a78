"""Who owns each page. Free + in use + quarantined = total, always."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

PageTable = Sequence[Sequence[int]]
"""For each cache group, a sequence's pages in token order."""


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence. A batch's rows are its spans, one after another."""

    start: int
    end: int
    pages: PageTable
    is_prompt: bool = True


class PageAllocator:
    """One group's pages. The lowest go first, which keeps runs long and resident memory small."""

    def __init__(self, num_pages: int) -> None:
        self.total = num_pages
        self._free = list(range(num_pages))
        self._in_use: set[int] = set()
        self._quarantined: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._in_use)

    @property
    def quarantined(self) -> int:
        return len(self._quarantined)

    def allocate(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} pages were asked for, and {self.free} are free")
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._in_use.update(pages)
        return pages

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._in_use.remove(page)
            heapq.heappush(self._free, page)

    def quarantine(self, pages: Iterable[int]) -> None:
        """Takes pages from their owner without freeing them: a read may still land there."""
        for page in pages:
            self._in_use.remove(page)
            self._quarantined.add(page)

    def lift_quarantine(self, pages: Iterable[int]) -> None:
        """Only the real end of the read may call this."""
        for page in pages:
            self._quarantined.remove(page)
            heapq.heappush(self._free, page)
