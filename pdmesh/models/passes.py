"""One batch's way through the layers: what is prepared once, and used by each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Kernels, Recurrence
from pdmesh.kv.device import to_device
from pdmesh.kv.pool import KvPool, LayerCache
from pdmesh.kv.spans import Span, segments
from pdmesh.models.parallel import Parallel

MakeAttention = Callable[[Sequence[Span], int], Attention]


@dataclass
class Pass:
    kernels: Kernels
    make_attention: MakeAttention
    parallel: Parallel
    pool: KvPool
    spans: Sequence[Span]
    _replays: list[Callable[[Recurrence], object]] = field(default_factory=list, init=False)
    _cos_sin: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def first_rows(self) -> list[int]:
        """Of each span, and last the number of rows."""
        return list(accumulate((span.rows for span in self.spans), initial=0))

    def indices(self, values: Sequence[int]) -> Tensor:
        return to_device(torch.tensor(values, dtype=torch.int64), self.kernels.device)

    def ends(self, wanted: Sequence[int]) -> tuple["Pass", Tensor]:
        """A pass over what these spans predict from: each one's last known token and its guesses.

        With it come those rows of this pass.
        """
        spans, rows = [], list[int]()
        for index in wanted:
            span, end_row = self.spans[index], self.first_rows[index + 1]
            spans.append(replace(span, start=span.end - span.num_guesses - 1))
            rows += range(end_row - spans[-1].rows, end_row)
        return replace(self, spans=spans), self.indices(rows)

    def cache(self, slot: tuple[int, int]) -> LayerCache:
        return self.pool.layers[slot[0]][slot[1]]

    @cached_property
    def positions(self) -> Tensor:
        return self.indices([at for span in self.spans for at in range(span.start, span.end)])

    def cos_sin(self, table: Tensor) -> Tensor:
        if id(table) not in self._cos_sin:
            self._cos_sin[id(table)] = table[self.positions]
        return self._cos_sin[id(table)]

    @cached_property
    def attention(self) -> Attention:
        return self.make_attention(self.spans, self.pool.geometry.page_size)

    @cached_property
    def rows_by_replica(self) -> list[int]:
        return self.parallel.rows_by_replica(self.first_rows[-1])

    def _recurrence(self, kept_rows: dict[int, int | None]) -> Recurrence:
        pool = self.pool.geometry.state_pool or 0
        parts = (segments(self.spans[i], self.first_rows[i], pool, n) for i, n in kept_rows.items())
        return self.kernels.recurrence([segment for part in parts for segment in part])

    @cached_property
    def _trial(self) -> Recurrence:
        spans = enumerate(self.spans)
        return self._recurrence({i: None if span.num_guesses else span.rows for i, span in spans})

    def recur(self, advance: Callable[[Recurrence], Tensor]) -> Tensor:
        """Runs a layer's recurrence. A span with guesses keeps its old state until `commit`."""
        if any(span.num_guesses for span in self.spans):
            self._replays.append(advance)
        return advance(self._trial)

    def commit(self, kept_rows: Sequence[int]) -> None:
        """Runs the recurrences again, for the spans with guesses, over the rows that stand."""
        if self._replays:
            spans = enumerate(self.spans)
            recurrence = self._recurrence({i: kept_rows[i] for i, s in spans if s.num_guesses})
            for advance in self._replays:
                advance(recurrence)
