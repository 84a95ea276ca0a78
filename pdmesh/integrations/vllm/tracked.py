"""One of the worker's requests inside vLLM's scheduler, and the few changes that it needs there."""

from dataclasses import dataclass, field
from typing import Any

from pdmesh.engine.request import RequestKind
from pdmesh.integrations.vllm.blocks import NULL_BLOCK
from pdmesh.integrations.vllm.messages import BlockIds, Ticket

UNMATCHED_HASH = bytes(32)


@dataclass
class Tracked:
    request: Any
    """vLLM's own `Request`."""
    ticket: Ticket
    is_admitted: bool = False
    has_run: bool = False
    is_preempted: bool = False
    is_withheld: bool = False
    """Whether vLLM keeps the blocks until it is told that a load or a hold has ended."""
    is_released: bool = False
    num_reported: int = 0
    """The worker knows that the KV of this many prompt tokens is in the blocks."""
    step_started_ns: int = 0
    cache_keys: list[bytes] = field(default_factory=list)
    pinned: dict[tuple[int, int], Any] = field(default_factory=dict)
    """The blocks that must outlast their window, by group and by place in its table."""

    @property
    def kind(self) -> RequestKind:
        return self.ticket.kind

    def limit_cache_hit(self, hash_block_size: int) -> None:
        """Leaves at least the prompt's last token to load, until `set_first_token`.

        With nothing to load, vLLM would at once run the placeholder of the first token.
        """
        hashes = self.request.block_hashes
        num_kept = self._num_hashes_before_last_token(hash_block_size)
        hashes[num_kept:] = [UNMATCHED_HASH] * len(hashes[num_kept:])

    def set_first_token(self, token_id: int, hash_block_size: int) -> None:
        """Replaces the placeholder, for which vLLM has kept room since it admitted the request."""
        request = self.request
        request.prompt_token_ids[-1] = token_id
        request._all_token_ids[-1] = token_id
        del request.block_hashes[self._num_hashes_before_last_token(hash_block_size) :]
        request.update_block_hashes()

    def _num_hashes_before_last_token(self, hash_block_size: int) -> int:
        return (self.ticket.num_prompt_tokens - 1) // hash_block_size

    def pin_window(self, pool: Any, block_ids: BlockIds, block_sizes: dict[int, int]) -> None:
        """Keeps the blocks that the decode worker's first page needs, though the window moves on.

        `block_sizes` has the groups that have windows.
        """
        for group, block_size in block_sizes.items():
            table = block_ids[group]
            for index in range(self.ticket.window_start // block_size, len(table)):
                if table[index] != NULL_BLOCK and (group, index) not in self.pinned:
                    self.pinned[group, index] = pool.blocks[table[index]]
                    pool.touch([self.pinned[group, index]])

    def with_pinned(self, block_ids: BlockIds) -> BlockIds:
        tables = [list(table) for table in block_ids]
        for (group, index), block in self.pinned.items():
            tables[group][index] = block.block_id
        return tables

    def unpin(self, pool: Any) -> None:
        pool.free_blocks(reversed(self.pinned.values()))
        self.pinned = {}
