"""The kernels in plain torch, for any device. A row's last bits can depend on its batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.base import Attention, Kernels, Linear, Recurrence, Table
from pdmesh.kernels.matrix import Matrix, Quantised, unpack_nibbles
from pdmesh.kernels.reference_recurrence import ChunkedRecurrence
from pdmesh.kv.pool import LayerCache
from pdmesh.kv.spans import Segment, Span
from pdmesh.kv.views import convert, read_tokens, write_tokens

# Weights of another type are converted in slices of this size, which stay in the CPU's cache.
CONVERT_ELEMENTS = 1 << 20
GPU_FACTOR = 64


class _Linear:
    def __init__(self, kernels: Kernels, weight: Matrix, bias: Tensor | None, gated: bool) -> None:
        def keep(x: Tensor) -> Tensor:
            kernels.weight_bytes += x.nbytes
            return x.to(kernels.device, copy=True, memory_format=torch.contiguous_format)

        self._dtype = kernels.dtype
        self._shape = weight.shape
        self._weight: Matrix
        if isinstance(weight, Quantised):
            codes = weight.codes
            if weight.bits == 4:
                codes = functional.pad(codes, (0, codes.shape[1] % 2))
                codes = codes[:, ::2] | codes[:, 1::2] << 4
            parts = map(keep, (codes, weight.scales, weight.row_scales))
            self._weight = Quantised(weight.bits, weight.group, *parts)
        else:
            self._weight = keep(weight)
        self._bias = None if bias is None else keep(bias.to(kernels.dtype))
        self._gated = gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(self._weight, Tensor) and self._weight.dtype == x.dtype:
            out = functional.linear(x, self._weight)
        else:
            size = max(1, CONVERT_ELEMENTS * (1 if x.is_cpu else GPU_FACTOR) // x.shape[1])
            slices = (self.rows(slice(at, at + size)) for at in range(0, self._shape[0], size))
            out = torch.cat([functional.linear(x, rows) for rows in slices], dim=1)
        if self._bias is not None:
            out += self._bias
        if self._gated:
            gate, up = out.chunk(2, dim=1)
            out = functional.silu(gate) * up
        return out if residual is None else out + residual

    def rows(self, ids: Tensor | slice) -> Tensor:
        weight = self._weight
        if isinstance(weight, Tensor):
            return weight[ids].to(self._dtype)
        codes = weight.codes[ids]
        if weight.bits == 4:
            codes = unpack_nibbles(codes)[:, : self._shape[1]]
        scales, row_scales = weight.scales[ids], weight.row_scales[ids]
        part = replace(weight, codes=codes, scales=scales, row_scales=row_scales)
        return part.dequantise().to(self._dtype)


class _Attention:
    def __init__(self, spans: Sequence[Span], page_size: int, device: torch.device) -> None:
        self._spans = spans
        self._page_size = page_size
        self._device = device
        self._positions = [torch.arange(span.start, span.end, device=device) for span in spans]
        self._row_offsets = torch.cat(self._positions) % page_size
        self._by_pool: dict[int, tuple[list[Tensor], Tensor]] = {}

    def _tables(self, pool: int) -> tuple[list[Tensor], Tensor]:
        """Each span's pages, and each row's page."""
        if pool not in self._by_pool:
            size = self._page_size
            tables = [
                torch.tensor(span.pages[pool][: -(-span.end // size)], device=self._device)
                for span in self._spans
            ]
            pairs = zip(tables, self._positions, strict=True)
            self._by_pool[pool] = tables, torch.cat([table[at // size] for table, at in pairs])
        return self._by_pool[pool]

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        where = self._tables(cache.pool)[1], self._row_offsets
        write_tokens(cache.keys, *where, convert(keys, cache.keys.dtype, cache.key_scale))
        if values is not None:
            write_tokens(cache.values, *where, convert(values, cache.keys.dtype, cache.value_scale))

    def attend(
        self, cache: LayerCache, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        results = []
        by_span = torch.split(queries, [span.rows for span in self._spans])
        for span, table, positions, rows in zip(
            self._spans, self._tables(cache.pool)[0], self._positions, by_span, strict=True
        ):
            first = max(0, span.start + 1 - (cache.window or span.end))
            page, skipped = divmod(first, self._page_size)
            keys, values = (
                read_tokens(view, table[page:], skipped + span.end - first)[skipped:]
                for view in (cache.keys, cache.values)
            )
            keys = convert(keys, rows.dtype, cache.key_scale)
            values = convert(values, rows.dtype, cache.value_scale)
            distance = positions[:, None] - torch.arange(first, span.end, device=self._device)
            mask = (distance >= 0) & (distance < (cache.window or span.end))
            q, k, v = (x.transpose(0, 1)[None] for x in (rows, keys, values))
            if sinks is not None:  # One more key, of zeros, whose score comes from the mask.
                k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
                scores = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
                mask = torch.cat([scores, sinks[:, None, None].expand(-1, span.rows, 1)], 2)
                mask = mask.to(q.dtype)
            out = functional.scaled_dot_product_attention(
                q, k, v, mask, scale=scale, enable_gqa=True
            )
            results.append(out[0].transpose(0, 1).flatten(1))
        return torch.cat(results)


class TorchKernels(Kernels):
    name = "torch"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Table:
        return _Linear(self, weight, bias, gated=False)

    def gated_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return _Linear(self, weight, bias, gated=True)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        kept = weight.to(self.device, copy=True)
        self.weight_bytes += kept.nbytes
        return lambda x: torch.einsum("rhi,hoi->rho", x, kept.to(x.dtype))

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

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

    def attention(self, spans: Sequence[Span], page_size: int) -> Attention:
        return _Attention(spans, page_size, self.device)

    def recurrence(self, segments: Sequence[Segment]) -> Recurrence:
        return ChunkedRecurrence(segments)
