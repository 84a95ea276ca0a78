"""Token spans, which tell a step's kernels about each sequence in the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

PageTable = Sequence[Sequence[int]]
"""A sequence's pages in each pool, in token order. In a state pool it has one slot."""

NO_PAGE = -1
"""Stands for a page that has left its window, and for a state that is all zeros or not kept."""


class StateCheckpoint(NamedTuple):
    """A copy of a recurrent state, which is kept in `slot` for the prefix cache."""

    position: int
    """The checkpoint holds the state after this many tokens."""
    slot: int


@dataclass(slots=True)
class TokenSpan:
    """Consecutive tokens of one sequence. A batch's rows are its token spans, in order."""

    start: int
    end: int
    pages: PageTable
    is_prompt: bool = True
    num_draft_tokens: int = 0
    """This many of the last tokens are draft tokens, which may yet be rejected."""
    restore_slot: int | None = None
    """The checkpoint slot that holds the state at `start`, if the sequence's own slot doesn't."""
    checkpoints: Sequence[StateCheckpoint] = ()
    """The checkpoints to save while these tokens are computed, in order of position."""

    @property
    def rows(self) -> int:
        return self.end - self.start

    @property
    def is_decode(self) -> bool:
        """Whether the span has one token of an answer, followed by any draft tokens."""
        return not self.is_prompt and self.rows == 1 + self.num_draft_tokens


class Segment(NamedTuple):
    """Rows that take a recurrent state from one slot to another."""

    first_row: int
    rows: int
    source: int
    """The slot that holds the state before the rows, or NO_PAGE for a state of zeros."""
    target: int
    """The slot that receives the state after the rows, or NO_PAGE to discard that state."""


def segments(
    span: TokenSpan, first_row: int, state_pool: int, kept_rows: int | None
) -> list[Segment]:
    """Cuts the token span's first `kept_rows` rows into segments, at its checkpoints.

    The last segment stores its state in the sequence's own slot. If `kept_rows` is None, one
    segment covers all the rows and stores no state.
    """
    (own_slot,) = span.pages[state_pool]
    source = span.restore_slot
    if source is None:
        source = own_slot if span.start > 0 else NO_PAGE
    if kept_rows is None:
        return [Segment(first_row, span.rows, source, NO_PAGE)]
    end = span.start + kept_rows
    stops: list[tuple[int, int]] = [stop for stop in span.checkpoints if stop.position <= end]
    stops.append((end, own_slot))
    result = []
    position = span.start
    for stop, target in stops:
        result.append(Segment(first_row + position - span.start, stop - position, source, target))
        position = stop
        source = target
    return result


def checked_pages(
    span: TokenSpan, pool: int, window: int, page_size: int, num_pages: int
) -> Sequence[int]:
    """Returns the sequence's pages in this pool, up to the token span's end.

    Kernels use page numbers unchecked, so this raises ValueError if a page within the window is
    outside the pool. Pages before the window may be NO_PAGE.
    """
    pages = span.pages[pool][: -(-span.end // page_size)]
    if len(pages) * page_size < span.end:
        raise ValueError(f"{span.end} tokens don't fit in {len(pages)} pages")
    first_live_token = max(0, span.start + 1 - window) if window else 0
    live = pages[first_live_token // page_size :]
    if not 0 <= min(live) <= max(live) < num_pages:
        raise ValueError("the batch's pages are not in this cache")
    return pages
