"""Runs attention on one back end for prefill tokens, and on another for decode tokens."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Kernels
from pdmesh.kv.memory import LayerCache
from pdmesh.kv.spans import TokenSpan


class PhasedAttention:
    """Makes a batch's attention from the back end that each token span's phase asks for."""

    def __init__(self, prefill: Kernels, decode: Kernels) -> None:
        self.prefill = prefill
        self.decode = decode

    def _kernels_for(self, span: TokenSpan) -> Kernels:
        return self.prefill if span.is_prompt else self.decode

    def __call__(self, spans: Sequence[TokenSpan], page_size: int) -> Attention:
        parts = []
        first_row = 0
        for kernels, consecutive in groupby(spans, self._kernels_for):
            part_spans = list(consecutive)
            end_row = first_row + sum(span.rows for span in part_spans)
            parts.append(_Part(kernels.attention(part_spans, page_size), slice(first_row, end_row)))
            first_row = end_row
        return parts[0].attention if len(parts) == 1 else _JoinedAttention(parts)


class _Part(NamedTuple):
    attention: Attention
    rows: slice


class _JoinedAttention:
    """One batch's attention, whose consecutive rows run on different back ends."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        for attention, rows in self._parts:
            attention.write(cache, keys[rows], None if values is None else values[rows])

    def attend(
        self,
        cache: LayerCache,
        queries: Tensor,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        return torch.cat(
            [
                attention.attend(cache, queries[rows], scale, sinks, soft_cap)
                for attention, rows in self._parts
            ]
        )
