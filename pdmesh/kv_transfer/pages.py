"""How a handoff reaches one rank's pages, and the way for pages in one of pdmesh's own layouts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pdmesh.kv.memory import KvMemory
from pdmesh.kv.views import Copy, Slab, convert

CopyTokens = Callable[[Sequence[Copy]], None]
"""A kernel that copies tokens between views of any geometries, converting their type."""

HEAD_AXIS = 4
"""Of a group's view, which is [page, layer, token block, token, head, ...]."""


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

    def scatter(self, span: PageSpan, staged: Staged) -> None:
        """Fills the span from staging. It starts a page, and the rest of its last page is free."""

    def read(self, span: PageSpan, dtype: torch.dtype) -> list[Tensor]:
        """Returns K and any V as [layer, token, head, dim], without using `pack`'s kernel."""

    def num_dropped(self, span: PageSpan) -> int:
        """Returns how many of the span's first tokens lie before a window, and have no memory."""

    def prefault(self, pool: int, start_page: int, end_page: int) -> None:
        """Makes these pages resident, so that a read into them takes no page faults."""


class OwnPages:
    """The `RankPages` of a `KvMemory`."""

    def __init__(self, memory: KvMemory, copy_tokens: CopyTokens) -> None:
        self.device = memory.device
        self.regions = memory.regions
        self._memory = memory
        self._copy_tokens = copy_tokens

    def pack(self, spans: Sequence[tuple[PageSpan, Staged]]) -> None:
        """Each cache group's pages are passed over once, however many spans it has."""
        copies_by_group: dict[int, list[Copy]] = defaultdict(list)
        for span, staged in spans:
            copies_by_group[span.group] += self._copies(span, self._slabs(span), staged)
        for copies in copies_by_group.values():
            self._copy_tokens(copies)

    def scatter(self, span: PageSpan, staged: Staged) -> None:
        self._copy_tokens(self._copies(span, staged, self._slabs(span)))

    def read(self, span: PageSpan, dtype: torch.dtype) -> list[Tensor]:
        items = zip(self._slabs(span), self._memory.scales[span.group], strict=True)
        return [convert(slab.read(), dtype, scales) for slab, scales in items]

    def num_dropped(self, span: PageSpan) -> int:
        return 0

    def prefault(self, pool: int, start_page: int, end_page: int) -> None:
        self._memory.prefault(pool, start_page, end_page)

    def _copies(
        self, span: PageSpan, sources: Sequence[Slab], destinations: Sequence[Slab]
    ) -> list[Copy]:
        scales = self._memory.scales[span.group]
        return [Copy(*fields) for fields in zip(sources, destinations, scales, strict=True)]

    def _slabs(self, span: PageSpan) -> list[Slab]:
        geometry = self._memory.geometry
        group = geometry.groups[span.group]
        first_head = span.heads.start - group.first_head
        first_token = span.start % geometry.for_group(group).page_size
        views = self._memory.views[span.group]
        narrowed = [view.narrow(HEAD_AXIS, first_head, len(span.heads)) for view in views]
        return [Slab(view, span.pages, first_token, span.end - span.start) for view in narrowed]
