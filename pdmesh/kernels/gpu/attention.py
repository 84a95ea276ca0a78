"""Describes one batch to the attention kernels, in one array on the device."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pdmesh.kernels.gpu import attention_kernels as kernels
from pdmesh.kernels.gpu.launch import Launch
from pdmesh.kernels.gpu.views import view_of
from pdmesh.kv.device import to_device
from pdmesh.kv.pool import LayerCache
from pdmesh.kv.spans import Span, checked_pages
from pdmesh.kv.views import FP8, convert

BLOCK_TOKENS = 16
SMALLEST_TILE = 16
"""What a matrix product's sides must reach."""
TILE_ELEMENTS = 8192
"""Bounds the running sums, which live in registers, and a tile of K or V."""
ENOUGH_PROGRAMS = 256
"""With fewer, a batch of answers is also split along its keys, to fill the GPU."""
MOST_SPLITS = 16


class TritonAttention:
    def __init__(
        self, launch: Launch, spans: Sequence[Span], page_size: int, room: int | None = None
    ) -> None:
        """With `room` for this many pages, it can be refilled with as many other single tokens."""
        self._launch = launch
        self._page_size = page_size
        self._room = room
        self._spans = spans
        self._tokens = 1 if all(span.rows == 1 for span in spans) else BLOCK_TOKENS
        self._rows = sum(span.rows for span in spans)
        self._num_blocks = sum(cdiv(span.rows, self._tokens) for span in spans)
        self._tables: dict[int, tuple[LayerCache, Tensor]] = {}

    def _describe(self, cache: LayerCache) -> Tensor:
        """Its blocks, and then its spans' page tables."""
        blocks, pages, row = array("i"), array("i"), 0
        for span in self._spans:
            for done in range(0, span.rows, self._tokens):
                rows = min(self._tokens, span.rows - done)
                blocks.extend(
                    (row + done, rows, span.start + done, 4 * self._num_blocks + len(pages))
                )
            pages.extend(
                checked_pages(span, cache.pool, cache.window, self._page_size, len(cache.keys))
            )
            row += span.rows
        blocks.extend([0] * (4 * self._num_blocks - len(blocks)))
        return to_device(torch.frombuffer(blocks + pages, dtype=torch.int32), cache.keys.device)

    def _table(self, cache: LayerCache) -> Tensor:
        if cache.pool not in self._tables:
            if view_of(cache.keys).page_size != self._page_size:
                raise ValueError("the batch's pages are not in this cache")
            if self._room is None:
                table = self._describe(cache)
            else:
                table = cache.keys.new_zeros(4 * self._num_blocks + self._room, dtype=torch.int32)
            self._tables[cache.pool] = cache, table
        return self._tables[cache.pool][1]

    def refill(self, spans: Sequence[Span]) -> None:
        if len(spans) > self._num_blocks or any(span.rows != 1 for span in spans):
            raise ValueError(f"it has room for {self._num_blocks} single tokens")
        self._spans = spans
        for cache, table in self._tables.values():
            described = self._describe(cache)
            table.narrow(0, 0, len(described)).copy_(described)

    def _dense(self, x: Tensor, heads: int, width: int) -> Tensor:
        if x.shape != (self._rows, heads, width):
            raise ValueError(f"expected {(self._rows, heads, width)}, found {tuple(x.shape)}")
        return x if x.stride()[1:] == (width, 1) else x.contiguous()

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        table = self._table(cache)
        halves = (cache.keys, keys, cache.key_scale), (cache.values, values, cache.value_scale)
        for pages, x, scale in halves:
            if x is not None:
                view, heads = view_of(pages), pages.shape[3]
                x = self._dense(convert(x, pages.dtype, scale), heads, view.width)
                if x.dtype is FP8:
                    x, pages = x.view(torch.uint8), pages.view(torch.uint8)
                self._launch(
                    kernels.write_rows,
                    (self._num_blocks, heads),
                    *(x, pages, table, table, x.stride(0), view),
                    TOKENS=self._tokens,
                    DIMS=next_power_of_2(view.width),
                )

    def attend(
        self, cache: LayerCache, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        key_view, value_view, table = view_of(cache.keys), view_of(cache.values), self._table(cache)
        kv_heads, width = cache.keys.shape[3], value_view.width
        share = queries.shape[1] // kv_heads
        queries = self._dense(queries, heads := share * kv_heads, key_view.width)
        dims, tokens = _tile(width), self._tokens
        most_rows = max(SMALLEST_TILE, min(128, 2 * TILE_ELEMENTS // dims))
        tile_heads = min(most_rows, _tile(next_power_of_2(share) * tokens)) // tokens
        groups = kv_heads * cdiv(share, tile_heads)
        splits = next_power_of_2(cdiv(ENOUGH_PROGRAMS, self._num_blocks * groups))
        splits = min(splits, MOST_SPLITS) if tokens == 1 else 1

        # Rows that only pad a batch are never written, and must stay finite.
        allocate = queries.new_empty if self._room is None else queries.new_zeros
        needs_merge = splits > 1 or sinks is not None
        kind = torch.float32 if needs_merge else queries.dtype
        means = allocate((self._rows, heads * splits * width), dtype=kind)
        log_totals = allocate(self._rows * heads * splits, dtype=torch.float32)
        is_fp8 = cache.keys.dtype is FP8
        self._launch(
            kernels.attend,
            (self._num_blocks, groups, splits),
            *(queries, cache.keys, cache.values, table, table, means, log_totals),
            *((scale * cache.key_scale, cache.value_scale) if is_fp8 else (scale, 1.0)),
            *(queries.stride(0), heads, share, cache.window, key_view, value_view),
            TOKENS=tokens,
            HEADS=tile_heads,
            KEYS=max(
                SMALLEST_TILE,
                min(
                    64,
                    2
                    * TILE_ELEMENTS
                    // _tile(max(width, key_view.width))
                    // queries.element_size(),
                ),
            ),
            KEY_DIMS=min(_tile(key_view.width), 64 if key_view.width % 128 else 128),
            VALUE_DIMS=dims,
            SPLITS=splits,
            num_warps=8 if tokens * tile_heads * dims > TILE_ELEMENTS else 4,
            num_stages=2,
        )
        if not needs_merge:
            return means
        out = queries.new_empty((self._rows, heads * width))
        parts = means, log_totals, sinks, out, heads, width
        self._launch(kernels.merge, (self._rows * heads,), *parts, DIMS=dims, SPLITS=splits)
        return out


def _tile(size: int) -> int:
    return max(SMALLEST_TILE, int(next_power_of_2(size)))
