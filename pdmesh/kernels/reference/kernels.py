"""The kernels in plain torch, for any device. A row's last bits can depend on its batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.base import Attention, EmbeddingTable, Kernels, Linear, Recurrence
from pdmesh.kernels.experts import Experts, GatedMlp, Router, Routing
from pdmesh.kernels.matrix import Matrix, stacked
from pdmesh.kernels.reference.experts import TorchExperts, TorchRouter
from pdmesh.kernels.reference.linear import TorchLinear
from pdmesh.kernels.reference.recurrence import ChunkedRecurrence
from pdmesh.kv.memory import LayerCache
from pdmesh.kv.spans import Segment, TokenSpan
from pdmesh.kv.views import convert, read_tokens, write_tokens


class _BatchPages(NamedTuple):
    """A batch's pages in one pool."""

    by_span: list[Tensor]
    """The page table of each token span."""
    by_row: Tensor
    """The page that holds each row's token."""


class _TorchAttention:
    def __init__(self, spans: Sequence[TokenSpan], page_size: int, device: torch.device) -> None:
        self._spans = spans
        self._page_size = page_size
        self._device = device
        self._positions = [torch.arange(span.start, span.end, device=device) for span in spans]
        self._row_offsets = torch.cat(self._positions) % page_size
        self._pages_by_pool: dict[int, _BatchPages] = {}

    def _pages(self, pool: int) -> _BatchPages:
        if pool not in self._pages_by_pool:
            by_span = []
            row_pages = []
            for span, positions in zip(self._spans, self._positions, strict=True):
                num_pages = -(-span.end // self._page_size)
                page_table = torch.tensor(span.pages[pool][:num_pages], device=self._device)
                by_span.append(page_table)
                row_pages.append(page_table[positions // self._page_size])
            self._pages_by_pool[pool] = _BatchPages(by_span, torch.cat(row_pages))
        return self._pages_by_pool[pool]

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        pages = self._pages(cache.pool).by_row
        keys = convert(keys, cache.keys.dtype, cache.key_scale)
        write_tokens(cache.keys, pages, self._row_offsets, keys)
        if values is not None:
            values = convert(values, cache.values.dtype, cache.value_scale)
            write_tokens(cache.values, pages, self._row_offsets, values)

    def attend(
        self,
        cache: LayerCache,
        queries: Tensor,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        results = []
        page_tables = self._pages(cache.pool).by_span
        queries_by_span = torch.split(queries, [span.rows for span in self._spans])
        for span, page_table, positions, span_queries in zip(
            self._spans, page_tables, self._positions, queries_by_span, strict=True
        ):
            window = cache.window or span.end
            first = max(0, span.start + 1 - window)
            keys = self._read(cache.keys, page_table, first, span.end)
            values = self._read(cache.values, page_table, first, span.end)
            keys = convert(keys, queries.dtype, cache.key_scale)
            values = convert(values, queries.dtype, cache.value_scale)
            distance = positions[:, None] - torch.arange(first, span.end, device=self._device)
            is_visible = (distance >= 0) & (distance < window)
            results.append(
                _masked_attention(span_queries, keys, values, is_visible, scale, sinks, soft_cap)
            )
        return torch.cat(results)

    def _read(self, view: Tensor, page_table: Tensor, first: int, end: int) -> Tensor:
        """Returns the tokens from `first` up to `end`, and touches no earlier page."""
        first_page, skipped = divmod(first, self._page_size)
        return read_tokens(view, page_table[first_page:], skipped + end - first)[skipped:]


def _masked_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    sinks: Tensor | None,
    soft_cap: float,
) -> Tensor:
    """Takes [token, head, dim] and a [query, key] mask, and returns [query, head * dim]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    if soft_cap:
        # torch's attention has no cap, so the scores come from the mask, and the queries are zero.
        scores = q[0] @ k[0].repeat_interleave(q.shape[1] // k.shape[1], 0).mT
        mask = torch.where(mask, soft_cap * torch.tanh(scores * (scale / soft_cap)), -torch.inf)
        q = torch.zeros_like(q)
    if sinks is not None:
        # A sink is one more key and value of zeros, whose score comes from the mask.
        k = functional.pad(k, (0, 0, 0, 1))
        v = functional.pad(v, (0, 0, 0, 1))
        key_scores = mask if soft_cap else torch.where(mask, 0.0, -torch.inf)
        key_scores = key_scores.expand(len(sinks), -1, -1)
        sink_scores = sinks[:, None, None].expand(-1, len(queries), 1)
        mask = torch.cat([key_scores, sink_scores], 2).to(q.dtype)
    out = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).flatten(1)


class TorchKernels(Kernels):
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> EmbeddingTable:
        return TorchLinear(self, weight, bias)

    def gated_linear(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        return TorchLinear(self, stacked([gate, up]), bias, is_gated=True)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        kept = weight.to(self.device, copy=True)
        self.count_weight_bytes(kept.nbytes)
        return lambda x: torch.einsum("rhi,hoi->rho", x, kept.to(x.dtype))

    def router(self, weight: Tensor, routing: Routing) -> Router:
        return TorchRouter(TorchLinear(self, weight.float(), None), routing)

    def experts(self, by_id: Mapping[int, GatedMlp], hidden_size: int, num_experts: int) -> Experts:
        return TorchExperts(by_id)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        return (wide * scale).to(x.dtype) * weight

    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        x = x[..., : cos_sin.shape[1]]
        first, second = x.chunk(2, dim=-1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def attention(self, spans: Sequence[TokenSpan], page_size: int) -> Attention:
        return _TorchAttention(spans, page_size, self.device)

    def recurrence(self, segments: Sequence[Segment]) -> Recurrence:
        return ChunkedRecurrence(segments)
