"""Describes one batch to csrc/attention.h and csrc/cache.h."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pdmesh.kernels.native_args import CacheView, address, rows_address
from pdmesh.kv.pool import LayerCache
from pdmesh.kv.spans import Span, checked_pages
from pdmesh.kv.views import FP8, convert

if TYPE_CHECKING:
    from pdmesh.kernels.native import NativeKernels


class NativeAttention:
    def __init__(self, kernels: "NativeKernels", spans: Sequence[Span], page_size: int) -> None:
        self._kernels = kernels
        self._page_size = page_size
        self.spans = spans
        self.rows = first_page = 0
        self._fields = array("q")
        for span in spans:
            self._fields.extend((self.rows, span.rows, span.start, first_page))
            self.rows += span.rows
            first_page += -(-span.end // page_size)
        self._pages: dict[int, array[int]] = {}

    def tables(self, cache: LayerCache, view: CacheView) -> tuple[int, int]:
        if cache.pool not in self._pages:
            size, flat = self._page_size, array("q")
            if size != view.page_size:
                raise ValueError("the batch's pages are not in this cache")
            for span in self.spans:
                flat.extend(checked_pages(span, cache.pool, cache.window, size, view.num_pages))
            self._pages[cache.pool] = flat
        return self._fields.buffer_info()[0], self._pages[cache.pool].buffer_info()[0]

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        scales = cache.key_scale, cache.value_scale
        for view, x, scale in zip(self._kernels.views(cache), (keys, values), scales, strict=True):
            if x is not None:
                x = convert(x, view.dtype, scale)
                self._kernels.module.write_cache(
                    rows_address(x, view.dtype, self.rows, view.heads, view.width),
                    view.address,
                    *self.tables(cache, view),
                    x.stride(0),
                    len(self.spans),
                )

    def attend(
        self, cache: LayerCache, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        keys, values = self._kernels.views(cache)
        heads = queries.shape[1] // keys.heads * keys.heads
        out = queries.new_empty((self.rows, heads * values.width))
        self._kernels.module.attend(
            rows_address(queries, torch.float32, self.rows, heads, keys.width),
            out.data_ptr(),
            keys.address,
            values.address,
            *self.tables(cache, keys),
            0 if sinks is None else address(sinks, heads),
            queries.stride(0),
            heads,
            len(self.spans),
            cache.window,
            self._kernels.num_threads,
            float(scale * cache.key_scale if keys.dtype is FP8 else scale),
        )
        return out.mul_(cache.value_scale) if values.dtype is FP8 else out
