"""How a handoff reaches one rank's pages, and the way for pages in one of pdmesh's own layouts."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import Copy, Slab, convert

CopyTokens = Callable[[Sequence[Copy]], None]
"""A kernel that copies tokens between views of any geometries, converting their type."""

HEAD_AXIS = 4
"""Of a group's view, which is [page, layer, token block, token, head, ...]."""
MAX_CACHED_VIEWS = 1024
"""Making a view takes as long as copying some hundred KiB, so each is made once."""


class PageSpan(NamedTuple):
    """Consecutive tokens of some heads of one cache group, in a rank's pages."""

    group: int
    heads: range
    """They are counted over the whole model."""
    pages: Sequence[int]
    """The first of them holds the token `start`."""
    start: int
    end: int


Staged = Sequence[Slab]
"""A span's place in the staging buffer: a slab for K, and one for V if the group has it."""


class RankPages(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def regions(self) -> Sequence[Tensor]:
        """The bytes that peers may read directly, with one tensor for each cache group."""

    def pack(self, spans: Sequence[tuple[PageSpan, Staged]]) -> None:
        """Copies each span into staging, in the type and layout of its slabs."""

    def scatter(self, spans: Sequence[tuple[PageSpan, Staged]]) -> None:
        """Fills each span from staging. It starts a page, and the rest of its last page is free."""

    def read(self, span: PageSpan, dtype: torch.dtype) -> list[Tensor]:
        """Returns K and any V as [layer, token, head, dim], without using `pack`'s kernel."""

    def num_dropped(self, span: PageSpan) -> int:
        """Returns how many of the span's first tokens lie before a window, and have no memory."""

    def prefault(self, pool: int, start_page: int, end_page: int) -> None:
        """Makes these pages resident, so that a read into them takes no page faults."""

    def scratch(self) -> "RankPages | None":
        """Returns a page of each pool in new memory, or None if copies never compile a kernel."""


class OwnPages:
    """The `RankPages` of a `KvMemory`."""

    def __init__(self, memory: KvMemory, copy_tokens: CopyTokens) -> None:
        self.device = memory.device
        self.regions = memory.regions
        self._memory = memory
        self._copy_tokens = copy_tokens
        self._scales = [scales.unbind() for scales in memory.scales]
        self._head_views = functools.lru_cache(MAX_CACHED_VIEWS)(self._narrow_to_heads)

    def pack(self, spans: Sequence[tuple[PageSpan, Staged]]) -> None:
        self._copy((span.group, self._slabs(span), staged) for span, staged in spans)

    def scatter(self, spans: Sequence[tuple[PageSpan, Staged]]) -> None:
        self._copy((span.group, staged, self._slabs(span)) for span, staged in spans)

    def read(self, span: PageSpan, dtype: torch.dtype) -> list[Tensor]:
        items = zip(self._slabs(span), self._scales[span.group], strict=True)
        return [convert(slab.read(), dtype, scales) for slab, scales in items]

    def num_dropped(self, span: PageSpan) -> int:
        return 0

    def prefault(self, pool: int, start_page: int, end_page: int) -> None:
        self._memory.prefault(pool, start_page, end_page)

    def scratch(self) -> "OwnPages":
        geometry = self._memory.geometry
        memory = KvMemory(geometry, [1] * len(geometry.pools), self.device)
        return OwnPages(memory, self._copy_tokens)

    def _copy(self, moves: Iterable[tuple[int, Sequence[Slab], Sequence[Slab]]]) -> None:
        """Each move is a cache group, sources and destinations. A group is passed over once."""
        copies_by_group: dict[int, list[Copy]] = defaultdict(list)
        for group, sources, destinations in moves:
            items = zip(sources, destinations, self._scales[group], strict=True)
            copies_by_group[group] += map(Copy._make, items)
        for copies in copies_by_group.values():
            self._copy_tokens(copies)

    def _slabs(self, span: PageSpan) -> list[Slab]:
        page_size, views = self._head_views(span.group, span.heads)
        num_tokens = span.end - span.start
        return [Slab(view, span.pages, span.start % page_size, num_tokens) for view in views]

    def _narrow_to_heads(self, group_index: int, heads: range) -> tuple[int, list[Tensor]]:
        """Returns the group's page size, and the views of these heads of its K and any V."""
        geometry = self._memory.geometry
        group = geometry.groups[group_index]
        first_head = heads.start - group.first_head
        views = self._memory.views[group_index]
        narrowed = [view.narrow(HEAD_AXIS, first_head, len(heads)) for view in views]
        return geometry.for_group(group).page_size, narrowed
