"""The kernels in plain torch, for any device. A row's last bits can depend on its batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.base import Attention, Kernels, Linear, Table
from pdmesh.kv.allocator import Span
from pdmesh.kv.pool import LayerCache
from pdmesh.kv.views import convert, read_tokens, write_tokens

# Weights of another type are converted in slices of this size, which stay in the CPU's cache.
CONVERT_ELEMENTS = 1 << 20


class _Linear:
    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None, gated: bool) -> None:
        self._dtype = kernels.dtype
        self._weight = weight.to(kernels.device, copy=True)
        self._bias = None if bias is None else bias.to(kernels.device, kernels.dtype, copy=True)
        self._gated = gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._weight.dtype == x.dtype:
            out = functional.linear(x, self._weight)
        else:
            slices = torch.split(self._weight, max(1, CONVERT_ELEMENTS // x.shape[1]))
            out = torch.cat([functional.linear(x, rows.to(x.dtype)) for rows in slices], dim=1)
        if self._bias is not None:
            out += self._bias
        if self._gated:
            gate, up = out.chunk(2, dim=1)
            out = functional.silu(gate) * up
        return out if residual is None else out + residual

    def rows(self, ids: Tensor) -> Tensor:
        return self._weight[ids].to(self._dtype)


class _Attention:
    def __init__(self, spans: Sequence[Span], page_size: int, device: torch.device) -> None:
        self._spans = spans
        self._positions = [torch.arange(span.start, span.end, device=device) for span in spans]
        self._tables = [
            torch.tensor(
                [pages[: -(-span.end // page_size)] for pages in span.pages], device=device
            )
            for span in spans
        ]
        pairs = zip(self._tables, self._positions, strict=True)
        self._row_pages = torch.cat([table[:, at // page_size] for table, at in pairs], dim=1)
        self._row_offsets = torch.cat(self._positions) % page_size

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        keys = convert(keys, cache.keys.dtype, cache.key_scale)
        values = convert(values, cache.values.dtype, cache.value_scale)
        write_tokens(cache.keys, self._row_pages[cache.group], self._row_offsets, keys)
        write_tokens(cache.values, self._row_pages[cache.group], self._row_offsets, values)

    def attend(self, cache: LayerCache, queries: Tensor, scale: float) -> Tensor:
        results = []
        by_span = torch.split(queries, [span.end - span.start for span in self._spans])
        for span, table, positions, rows in zip(
            self._spans, self._tables, self._positions, by_span, strict=True
        ):
            keys = read_tokens(cache.keys, table[cache.group], span.end)
            values = read_tokens(cache.values, table[cache.group], span.end)
            keys = convert(keys, rows.dtype, cache.key_scale)
            values = convert(values, rows.dtype, cache.value_scale)
            distance = positions[:, None] - torch.arange(span.end, device=positions.device)
            visible = (distance >= 0) & (distance < (cache.window or span.end))
            q, k, v = (x.transpose(0, 1)[None] for x in (rows, keys, values))
            out = functional.scaled_dot_product_attention(
                q, k, v, visible, scale=scale, enable_gqa=True
            )
            results.append(out[0].transpose(0, 1).flatten(1))
        return torch.cat(results)


class TorchKernels(Kernels):
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Table:
        return _Linear(self, weight, bias, gated=False)

    def gated_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return _Linear(self, weight, bias, gated=True)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        return (wide * scale).to(x.dtype) * weight

    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        first, second = x.chunk(2, dim=-1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))

    def attention(self, spans: Sequence[Span], page_size: int) -> Attention:
        return _Attention(spans, page_size, self.device)
