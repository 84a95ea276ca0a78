"""Attention on one back end for answers and on another for prompts."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Kernels
from pdmesh.kv.pool import LayerCache
from pdmesh.kv.spans import Span


class PhasedAttention:
    """Makes the attention for a batch."""

    def __init__(self, prefill: Kernels, decode: Kernels) -> None:
        self._by_phase = {True: prefill, False: decode}
        self.decode = decode

    def __call__(self, spans: Sequence[Span], page_size: int) -> Attention:
        runs = [(k, list(run)) for k, run in groupby(spans, lambda s: self._by_phase[s.is_prompt])]
        parts = [kernels.attention(run, page_size) for kernels, run in runs]
        rows = [sum(span.rows for span in run) for _, run in runs]
        return parts[0] if len(parts) == 1 else _Joined(parts, rows)


class _Joined:
    def __init__(self, parts: list[Attention], rows: list[int]) -> None:
        self._parts = parts
        self._rows = [slice(*ends) for ends in pairwise(accumulate(rows, initial=0))]

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        for part, rows in zip(self._parts, self._rows, strict=True):
            part.write(cache, keys[rows], None if values is None else values[rows])

    def attend(
        self, cache: LayerCache, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        pairs = zip(self._parts, self._rows, strict=True)
        return torch.cat([part.attend(cache, queries[rows], scale, sinks) for part, rows in pairs])
