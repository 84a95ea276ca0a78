"""Keeps the blocks of a request with NaN logits from every other request, until they are zeroed.

vLLM's kernels read past a sequence's end in its last block, and multiply what is there by zero.
"""

from collections import deque
from typing import Any

from pdmesh.integrations.vllm.blocks import NULL_BLOCK


class SpoiledBlocks:
    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool
        self._waiting: dict[int, Any] = {}
        """Some request may still hold these blocks, by their ids."""
        self._zeroing: deque[list[Any]] = deque()
        """The blocks that each step zeroes, for the steps that have yet to end."""

    @property
    def needs_step(self) -> bool:
        return any(self._zeroing) or bool(self._unshared())

    def add(self, block_ids: set[int]) -> None:
        for block_id in block_ids - {NULL_BLOCK} - self._waiting.keys():
            self._waiting[block_id] = self._pool.blocks[block_id]
            self._pool.touch([self._waiting[block_id]])

    def take_for_step(self) -> list[int]:
        """Returns the blocks that the ranks must zero in the step that is being scheduled."""
        block_ids = self._unshared()
        self._zeroing.append([self._waiting.pop(block_id) for block_id in block_ids])
        return block_ids

    def on_step_ended(self) -> None:
        if blocks := self._zeroing.popleft():
            self._pool.free_blocks(blocks)

    def _unshared(self) -> list[int]:
        return [block_id for block_id, block in self._waiting.items() if block.ref_cnt == 1]
