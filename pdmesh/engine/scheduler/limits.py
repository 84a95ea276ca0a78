"""What one replica may hold and run."""

from dataclasses import dataclass

from pdmesh.kv.geometry import Geometry


@dataclass(frozen=True)
class SchedulerLimits:
    pool_pages: tuple[int, ...]
    """The number of pages, or of state slots, in each of the geometry's pools."""
    chunk_tokens: int
    """The most prompt tokens in one step."""
    max_running: int
    max_waiting: int
    max_receiving: int
    """The most sequences that may have pages and wait for a handoff to fill them."""
    extra_slots: int = 0
    """How many sequences in transfer may hold pages, beyond `max_running`."""
    prefix_cache: bool = False
    slots_per_request: int = 1
    """A running sequence's state slots: one for its state, and the rest for checkpoints."""
    track_interval: int = 0
    """The number of tokens between state checkpoints, which is a multiple of the page size."""
    max_draft_tokens: int = 0
    cache_allowance: int | None = None
    """The cached pages that PageAllocator keeps at first. With None, they may fill a pool."""


def window_pages(geometry: Geometry, window: int, chunk_tokens: int, max_draft_tokens: int) -> int:
    """Returns the most pages that a sequence holds of a window pool, in a step of this chunk."""
    # A step can verify one set of draft tokens and draft another.
    num_tokens = window - 1 + chunk_tokens + 2 * max_draft_tokens
    return geometry.pages_for(num_tokens) + 1  # The window may start in the middle of a page.
