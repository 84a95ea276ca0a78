"""Places a chunk's blocks in the staging buffers of one side of a transfer."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pdmesh.kv_transfer.plan.routes import HeadRoute

ALIGNMENT_BYTES = 64
"""Each block starts on a cache line."""


class StagingBlock(NamedTuple):
    """The room that one route needs in a staging buffer."""

    route: HeadRoute
    rank: int
    """The rank whose staging buffer holds the block."""
    contents: Hashable
    """Routes with the same rank and equal contents share one block."""
    page_bytes: int
    """The block's size for a chunk of one page."""


class StagingLayout:
    """Where the blocks lie in one side's staging buffers, for a chunk of one page.

    For a chunk of n pages, every offset and the size are n times as large.
    """

    def __init__(self, blocks: Iterable[StagingBlock]) -> None:
        self.offsets: dict[HeadRoute, int] = {}
        """The byte offset of each route's block from the start of the chunk's staging."""
        placed: dict[tuple[int, Hashable], int] = {}
        used_bytes_by_rank: dict[int, int] = defaultdict(int)
        for block in blocks:
            key = (block.rank, block.contents)
            if key not in placed:
                placed[key] = used_bytes_by_rank[block.rank]
                used_bytes_by_rank[block.rank] += _aligned(block.page_bytes)
            self.offsets[block.route] = placed[key]
        self.page_bytes = max(used_bytes_by_rank.values(), default=0)
        """The most that any rank needs. A chunk reserves the same bytes on every rank."""


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
