"""What a forward pass prepares once for its batch, and every layer then uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Kernels, Recurrence
from pdmesh.kv.device import to_device
from pdmesh.kv.memory import KvMemory, LayerCache
from pdmesh.kv.spans import Segment, TokenSpan, segments
from pdmesh.layers.parallel import Parallel
from pdmesh.layers.specs import CacheSlot

MakeAttention = Callable[[Sequence[TokenSpan], int], Attention]
"""Prepares paged attention for a batch, from its token spans and the page size."""


@dataclass
class ForwardBatch:
    """A row is one token. The batch's rows are its token spans, one after another."""

    kernels: Kernels
    make_attention: MakeAttention
    parallel: Parallel
    kv_memory: KvMemory
    spans: Sequence[TokenSpan]
    is_in_graph: bool = False
    """Nothing may then wait for the device, and all replicas in step have equally many rows."""
    replay_commit: Callable[[Sequence[Segment]], None] | None = None
    """If a graph has run the batch, this takes the place of `advance_again`."""
    _uncommitted: list[Callable[[Recurrence], object]] = field(default_factory=list, init=False)
    _cos_sin: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def first_rows(self) -> list[int]:
        """The first row of each token span, followed by the number of rows."""
        return list(accumulate((span.rows for span in self.spans), initial=0))

    def int_tensor(self, values: Sequence[int]) -> Tensor:
        """Copies token ids or row numbers to the model's device."""
        return to_device(torch.tensor(values, dtype=torch.int64), self.kernels.device)

    def logit_rows(self, span_indices: Sequence[int]) -> tuple["ForwardBatch", Tensor]:
        """Selects the rows that need logits: each span's last known token, and its draft tokens.

        Returns a batch of only those rows, and their row numbers in this batch.
        """
        tails = []
        rows: list[int] = []
        for index in span_indices:
            span = self.spans[index]
            end_row = self.first_rows[index + 1]
            num_rows = span.num_draft_tokens + 1
            tails.append(replace(span, start=span.end - num_rows))
            rows += range(end_row - num_rows, end_row)
        return replace(self, spans=tails), self.int_tensor(rows)

    def cache(self, slot: CacheSlot) -> LayerCache:
        return self.kv_memory.layers[slot.group][slot.layer]

    @cached_property
    def positions(self) -> Tensor:
        positions: list[int] = []
        for span in self.spans:
            positions += range(span.start, span.end)
        return self.int_tensor(positions)

    def cos_sin(self, rope_table: Tensor) -> Tensor:
        """The table's entry for each row. Layers that share a table share the lookup."""
        if id(rope_table) not in self._cos_sin:
            self._cos_sin[id(rope_table)] = rope_table[self.positions]
        return self._cos_sin[id(rope_table)]

    @cached_property
    def attention(self) -> Attention:
        return self.make_attention(self.spans, self.kv_memory.geometry.page_size)

    @property
    def has_draft_tokens(self) -> bool:
        return any(span.num_draft_tokens for span in self.spans)

    def run_recurrence(self, advance: Callable[[Recurrence], Tensor]) -> Tensor:
        """Runs a layer's recurrence.

        A span with draft tokens keeps its old state until `commit_states`.
        """
        if self.has_draft_tokens:
            self._uncommitted.append(advance)
        return advance(self.recurrence)

    def commit_states(self, num_accepted_rows: Sequence[int]) -> None:
        """Runs the recurrences again for the spans with draft tokens, over their accepted rows."""
        if not self.has_draft_tokens or self.kv_memory.geometry.state_pool is None:
            return
        all_segments = []
        for index, span in enumerate(self.spans):
            if span.num_draft_tokens:
                all_segments += self._segments(index, num_accepted_rows[index])
        if self.replay_commit:
            self.replay_commit(all_segments)
        else:
            self.advance_again(self.kernels.recurrence(all_segments))

    def advance_again(self, recurrence: Recurrence) -> None:
        """Runs every layer's recurrence on the inputs that it had in this batch."""
        for advance in self._uncommitted:
            advance(recurrence)

    @cached_property
    def recurrence(self) -> Recurrence:
        return self.kernels.recurrence(self.all_segments())

    def all_segments(self) -> list[Segment]:
        all_segments = []
        for index, span in enumerate(self.spans):
            all_segments += self._segments(index, None if span.num_draft_tokens else span.rows)
        return all_segments

    def _segments(self, index: int, num_kept_rows: int | None) -> list[Segment]:
        state_pool = self.kv_memory.geometry.state_pool or 0
        return segments(self.spans[index], self.first_rows[index], state_pool, num_kept_rows)
