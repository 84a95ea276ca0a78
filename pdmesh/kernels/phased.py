"""Attention on one back end for answers and on another for prompts."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Kernels
from pdmesh.kv.allocator import Span
from pdmesh.kv.pool import LayerCache


class PhasedAttention:
    """Makes the attention for a batch."""

    def __init__(self, prefill: Kernels, decode: Kernels) -> None:
        self._by_phase = {True: prefill, False: decode}

    def __call__(self, spans: Sequence[Span], page_size: int) -> Attention:
        runs = [(k, list(run)) for k, run in groupby(spans, lambda s: self._by_phase[s.is_prompt])]
        parts = [kernels.attention(run, page_size) for kernels, run in runs]
        rows = [sum(span.end - span.start for span in run) for _, run in runs]
        return parts[0] if len(parts) == 1 else _Joined(parts, rows)


class _Joined:
    def __init__(self, parts: list[Attention], rows: list[int]) -> None:
        self._parts = parts
        self._rows = rows

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        split = keys.split_with_sizes(self._rows), values.split_with_sizes(self._rows)
        for part, k, v in zip(self._parts, *split, strict=True):
            part.write(cache, k, v)

    def attend(self, cache: LayerCache, queries: Tensor, scale: float) -> Tensor:
        pairs = zip(self._parts, queries.split_with_sizes(self._rows), strict=True)
        return torch.cat([part.attend(cache, rows, scale) for part, rows in pairs])
