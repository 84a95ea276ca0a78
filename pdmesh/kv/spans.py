"""What a step's kernels need to know about each sequence in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

PageTable = Sequence[Sequence[int]]
"""For each pool, a sequence's pages in token order, or its one state slot."""

NO_PAGE = -1
"""Stands for a page that has left its window, and for a state that is all zeros or not kept."""


class Checkpoint(NamedTuple):
    position: int
    """It is the state after this many tokens."""
    slot: int


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. A batch's rows are its spans, one after another."""

    start: int
    end: int
    pages: PageTable
    is_prompt: bool = True
    num_guesses: int = 0
    """This many of its last tokens may yet be rejected."""
    restore_slot: int | None = None
    """A checkpoint that holds the state at `start`, where the sequence's own slot doesn't."""
    checkpoints: Sequence[Checkpoint] = ()
    """To take on the way, in order."""

    @property
    def rows(self) -> int:
        return self.end - self.start


class Segment(NamedTuple):
    """Rows that take a recurrent state from one slot to another."""

    first_row: int
    rows: int
    source: int
    target: int


def segments(span: Span, first_row: int, state_pool: int, kept_rows: int | None) -> list[Segment]:
    """Those that store the state after the span's first `kept_rows`. With None, none is stored."""
    (own,) = span.pages[state_pool]
    source = span.restore_slot
    if source is None:
        source = own if span.start else NO_PAGE
    if kept_rows is None:
        return [Segment(first_row, span.rows, source, NO_PAGE)]
    position, end, parts = span.start, span.start + kept_rows, []
    for stop, target in [*(c for c in span.checkpoints if c.position <= end), (end, own)]:
        parts.append(Segment(first_row + position - span.start, stop - position, source, target))
        position, source = stop, target
    return parts


def checked_pages(
    span: Span, pool: int, window: int, page_size: int, num_pages: int
) -> Sequence[int]:
    """Its pages up to its end. Kernels trust that those within its window are in the pool."""
    pages = span.pages[pool][: -(-span.end // page_size)]
    if len(pages) * page_size < span.end:
        raise ValueError(f"{span.end} tokens don't fit in {len(pages)} pages")
    live = pages[max(0, span.start + 1 - (window or span.end)) // page_size :]
    if not 0 <= min(live) <= max(live) < num_pages:
        raise ValueError("the batch's pages are not in this cache")
    return pages
