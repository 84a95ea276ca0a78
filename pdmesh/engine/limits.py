"""What one replica may hold and run."""

from dataclasses import dataclass

from pdmesh.kv.geometry import Geometry


@dataclass(frozen=True)
class Limits:
    pool_pages: tuple[int, ...]
    """Pages, or state slots, in each of the geometry's pools."""
    chunk_tokens: int
    max_running: int
    max_waiting: int
    max_receiving: int
    extra_slots: int = 0
    """Requests in transfer that may hold pages beside those that run."""
    prefix_cache: bool = False
    slots_per_request: int = 1
    track_interval: int = 0
    """Tokens between checkpoints of a state; a multiple of the page size."""
    max_guesses: int = 0
    cache_allowance: int | None = None
    """See PageAllocator. By default the cache may fill its pools at once."""


def window_pages(geometry: Geometry, window: int, chunk_tokens: int, max_guesses: int) -> int:
    """The most that a sequence holds of a window pool, in a step of this many known tokens."""
    return geometry.pages_for(window - 1 + chunk_tokens + 2 * max_guesses) + 1
