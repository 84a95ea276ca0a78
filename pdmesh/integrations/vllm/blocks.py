"""Translates between pdmesh's pages and vLLM's blocks.

vLLM gives a request a block table for each of its KV cache groups. It may spread the layers of one
pool over several such groups, whose blocks may differ in size. So a page stands for one or more
blocks of each, and its number has their ids side by side. Page numbers never leave the worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdmesh.integrations.vllm.messages import BlockIds

NULL_BLOCK = 0
"""vLLM's id for a block that has left its window, or was never needed."""
BLOCK_ID_BITS = 32


class GroupBlocks(NamedTuple):
    """The part that one of vLLM's KV cache groups has in a pool's pages."""

    group: int
    first_field: int
    """The place of its first block's id in a page number."""
    blocks_per_page: int

    def blocks_of(self, pages: Sequence[int]) -> list[int]:
        mask = (1 << BLOCK_ID_BITS) - 1
        fields = range(self.first_field, self.first_field + self.blocks_per_page)
        return [(page >> (BLOCK_ID_BITS * field)) & mask for page in pages for field in fields]


@dataclass(frozen=True)
class PoolBlocks:
    groups: tuple[GroupBlocks, ...]
    is_state: bool

    def pages_of(self, block_ids: BlockIds) -> list[int]:
        pages: list[int] = []
        for part in self.groups:
            table = block_ids[part.group]
            if self.is_state:  # Any blocks before the last hold earlier states.
                table = table[-1:]
            for index, block in enumerate(table):
                page, within_page = divmod(index, part.blocks_per_page)
                if page == len(pages):
                    pages.append(0)
                pages[page] |= block << (BLOCK_ID_BITS * (part.first_field + within_page))
        return pages

    def count_blocks(self, pages: Sequence[int]) -> int:
        return sum(block != NULL_BLOCK for part in self.groups for block in part.blocks_of(pages))
