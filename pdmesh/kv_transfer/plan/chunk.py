"""The unit of a KV transfer: consecutive tokens of one pool, and where they lie on each side."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Chunk:
    """The tokens `start` to `end` of one pool, which decode reads together.

    `start` is the first token of a destination page. A recurrent state is token 0 to 1.
    """

    pool: int
    start: int
    end: int
    source_pages: Sequence[int]
    """Prefill's pages in token order, beginning with the page that holds `start`."""
    destination_pages: Sequence[int] = ()
    """Decode's pages in token order. Only decode knows them."""
    source_replica: int = 0
    source_staging: int = 0
    """The byte offset of the chunk's blocks in each prefill rank's staging buffer."""
    destination_staging: int = 0
    """The byte offset of the chunk's blocks in each decode rank's staging buffer."""
    checksums: Sequence[int] = ()
    """A checksum for each of the pool plan's routes, if the plan asks for them."""
