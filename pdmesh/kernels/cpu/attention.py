"""Describes one batch to csrc/attention.h and csrc/cache.h."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pdmesh.kernels.cpu.arguments import NULL, CacheView, address, rows_address
from pdmesh.kv.memory import LayerCache
from pdmesh.kv.spans import TokenSpan, checked_pages
from pdmesh.kv.views import FP8, convert

if TYPE_CHECKING:
    from pdmesh.kernels.cpu.kernels import NativeKernels


class NativeAttention:
    def __init__(
        self, kernels: "NativeKernels", spans: Sequence[TokenSpan], page_size: int
    ) -> None:
        self._kernels = kernels
        self._page_size = page_size
        self.spans = spans
        self.rows = 0
        self._span_fields = array("q")
        """A `TokenSpan` struct of csrc/cache.h for each token span."""
        first_page = 0
        for span in spans:
            self._span_fields.extend((self.rows, span.rows, span.start, first_page))
            self.rows += span.rows
            first_page += -(-span.end // page_size)
        self._pages_by_pool: dict[int, array[int]] = {}

    def addresses(self, cache: LayerCache, view: CacheView) -> tuple[int, int]:
        """Returns the addresses of the token spans and of their page tables for this cache."""
        pool = cache.pool
        if pool not in self._pages_by_pool:
            if self._page_size != view.page_size:
                raise ValueError("the batch's pages are not in this cache")
            pages = array("q")
            for span in self.spans:
                pages.extend(
                    checked_pages(span, pool, cache.window, view.page_size, view.num_pages)
                )
            self._pages_by_pool[pool] = pages
        return self._span_fields.buffer_info()[0], self._pages_by_pool[pool].buffer_info()[0]

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        key_view, value_view = self._kernels.views(cache)
        self._write(cache, key_view, convert(keys, key_view.dtype, cache.key_scale))
        if values is not None:
            self._write(cache, value_view, convert(values, value_view.dtype, cache.value_scale))

    def _write(self, cache: LayerCache, view: CacheView, x: Tensor) -> None:
        self._kernels.module.write_cache(
            rows_address(x, view.dtype, self.rows, view.heads, view.width),
            view.address,
            *self.addresses(cache, view),
            x.stride(0),
            len(self.spans),
        )

    def attend(
        self,
        cache: LayerCache,
        queries: Tensor,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        keys, values = self._kernels.views(cache)
        # Query heads that don't divide among the KV heads then fail the check of the shape.
        heads = queries.shape[1] // keys.heads * keys.heads
        # Where torch runs the rest of the model, the queries and the sinks may have 16 bits.
        wide_queries = queries.float()
        wide_sinks = None if sinks is None else sinks.float()
        out = wide_queries.new_empty((self.rows, heads * values.width))
        self._kernels.module.attend(
            rows_address(wide_queries, torch.float32, self.rows, heads, keys.width),
            out.data_ptr(),
            keys.address,
            values.address,
            *self.addresses(cache, keys),
            NULL if wide_sinks is None else address(wide_sinks, heads),
            wide_queries.stride(0),
            heads,
            len(self.spans),
            cache.window,
            self._kernels.num_threads,
            self._kernels.attention_product(keys),
            float(scale * cache.key_scale if keys.dtype is FP8 else scale),
            float(soft_cap),
        )
        if values.dtype is FP8:
            out.mul_(cache.value_scale)
        return out.to(queries.dtype)
