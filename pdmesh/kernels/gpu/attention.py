"""Describes one batch to the attention kernels, in one array on the device."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pdmesh.kernels.gpu import attention_kernels as kernels
from pdmesh.kernels.gpu.launch import Launch
from pdmesh.kernels.gpu.views import HEAD_AXIS, view_of
from pdmesh.kv.device import to_device
from pdmesh.kv.memory import LayerCache
from pdmesh.kv.spans import TokenSpan, checked_pages
from pdmesh.kv.views import FP8

BLOCK_FIELDS: int = kernels.BLOCK_FIELDS.value
PREFILL_BLOCK_TOKENS = 16
"""The tokens in a block, unless every sequence has a single token or the batch is a graph's."""
MIN_TILE = 16
"""Each side of a matrix product in Triton must be at least this long."""
MAX_TILE_QUERIES = 128
MAX_TILE_KEYS = 64
TILE_ELEMENTS = 8192
"""This bounds the running sums, which live in registers, and a tile of K or V."""
ENOUGH_PROGRAMS = 256
"""A decode batch with fewer programs is also split along its keys, to fill the GPU."""
MAX_SPLITS = 16


class _Tiling(NamedTuple):
    """How much of the work one program of `kernels.attend` takes at a time."""

    heads: int
    """The query heads in a program, all of one KV head."""
    keys: int
    key_dims: int
    value_dims: int
    num_warps: int


def _tile(size: int) -> int:
    return max(MIN_TILE, int(next_power_of_2(size)))


def _choose_tiling(
    tokens: int, heads_per_kv: int, key_width: int, value_width: int, element_bytes: int
) -> _Tiling:
    value_dims = _tile(value_width)
    # A query here is one head of one token.
    max_queries = max(MIN_TILE, min(MAX_TILE_QUERIES, 2 * TILE_ELEMENTS // value_dims))
    queries = min(max_queries, _tile(next_power_of_2(heads_per_kv) * tokens))
    keys_that_fit = 2 * TILE_ELEMENTS // _tile(max(key_width, value_width)) // element_bytes
    return _Tiling(
        heads=queries // tokens,
        keys=max(MIN_TILE, min(MAX_TILE_KEYS, keys_that_fit)),
        key_dims=min(_tile(key_width), 64 if key_width % 128 else 128),
        value_dims=value_dims,
        num_warps=8 if queries * value_dims > TILE_ELEMENTS else 4,
    )


class TritonAttention:
    def __init__(
        self,
        launch: Launch,
        spans: Sequence[TokenSpan],
        page_size: int,
        max_pages: int | None = None,
        span_rows: int = 1,
    ) -> None:
        """With `max_pages`, `refill` takes batches whose page tables total that many pages.

        Their spans then go in blocks that suit `span_rows`.
        """
        self._launch = launch
        self._page_size = page_size
        self._max_pages = max_pages
        self._spans = spans
        self._block_tokens = PREFILL_BLOCK_TOKENS
        if all(span.rows == 1 for span in spans):
            self._block_tokens = min(next_power_of_2(span_rows), PREFILL_BLOCK_TOKENS)
        self._rows = sum(span.rows for span in spans)
        self._num_blocks = sum(cdiv(span.rows, self._block_tokens) for span in spans)
        self._metadata_by_pool: dict[int, tuple[LayerCache, Tensor]] = {}

    def _describe(self, cache: LayerCache) -> Tensor:
        """Returns the batch's metadata: its blocks, and then each token span's page table."""
        pages_start = BLOCK_FIELDS * self._num_blocks
        blocks = array("i")
        pages = array("i")
        first_row = 0
        for span in self._spans:
            page_table_start = pages_start + len(pages)
            for done in range(0, span.rows, self._block_tokens):
                rows = min(self._block_tokens, span.rows - done)
                blocks.extend((first_row + done, rows, span.start + done, page_table_start))
            pages.extend(
                checked_pages(span, cache.pool, cache.window, self._page_size, len(cache.keys))
            )
            first_row += span.rows
        blocks.extend([0] * (pages_start - len(blocks)))  # Blocks with no rows pad the batch.
        return to_device(torch.frombuffer(blocks + pages, dtype=torch.int32), cache.keys.device)

    def _metadata(self, cache: LayerCache) -> Tensor:
        """Returns the metadata for the cache's pool, which all layers of that pool share."""
        if cache.pool not in self._metadata_by_pool:
            if view_of(cache.keys).page_size != self._page_size:
                raise ValueError("the batch's pages are not in this cache")
            if self._max_pages is None:
                metadata = self._describe(cache)
            else:
                length = BLOCK_FIELDS * self._num_blocks + self._max_pages
                metadata = cache.keys.new_zeros(length, dtype=torch.int32)
            self._metadata_by_pool[cache.pool] = (cache, metadata)
        _, metadata = self._metadata_by_pool[cache.pool]
        return metadata

    def refill(self, spans: Sequence[TokenSpan]) -> None:
        if sum(span.rows for span in spans) > self._rows:
            raise ValueError(f"the batch has room only for {self._rows} rows")
        self._spans = spans
        for cache, metadata in self._metadata_by_pool.values():
            described = self._describe(cache)
            metadata.narrow(0, 0, len(described)).copy_(described)

    def _checked_rows(self, x: Tensor, heads: int, width: int) -> Tensor:
        """Checks the shape of [row, head, dim], and makes each row contiguous."""
        if x.shape != (self._rows, heads, width):
            raise ValueError(f"expected {(self._rows, heads, width)}, found {tuple(x.shape)}")
        return x if x.stride()[1:] == (width, 1) else x.contiguous()

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        metadata = self._metadata(cache)
        self._write(cache.keys, metadata, keys, cache.key_scale)
        if values is not None:
            self._write(cache.values, metadata, values, cache.value_scale)

    def _write(self, pages: Tensor, metadata: Tensor, x: Tensor, scale: float) -> None:
        view = view_of(pages)
        heads = pages.shape[HEAD_AXIS]
        if pages.dtype is FP8:
            pages = pages.view(torch.uint8)
        else:
            x = x.to(pages.dtype)
        x = self._checked_rows(x, heads, view.width)
        self._launch(
            kernels.write_rows,
            (self._num_blocks, heads),
            x,
            pages,
            metadata,
            float(scale),
            x.stride(0),
            view,
            TOKENS=self._block_tokens,
            DIMS=next_power_of_2(view.width),
        )

    def _num_splits(self, num_programs: int) -> int:
        """Returns into how many parts each sequence's keys are split."""
        if self._block_tokens == PREFILL_BLOCK_TOKENS:
            return 1
        return min(MAX_SPLITS, int(next_power_of_2(cdiv(ENOUGH_PROGRAMS, num_programs))))

    def attend(
        self,
        cache: LayerCache,
        queries: Tensor,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        key_view = view_of(cache.keys)
        value_view = view_of(cache.values)
        metadata = self._metadata(cache)
        width = value_view.width
        kv_heads = cache.keys.shape[HEAD_AXIS]
        heads_per_kv = queries.shape[1] // kv_heads
        heads = heads_per_kv * kv_heads
        queries = self._checked_rows(queries, heads, key_view.width)
        tiling = _choose_tiling(
            self._block_tokens, heads_per_kv, key_view.width, width, queries.element_size()
        )
        head_tiles = kv_heads * cdiv(heads_per_kv, tiling.heads)
        splits = self._num_splits(self._num_blocks * head_tiles)

        # Rows that only pad a batch are never written, and must stay finite.
        allocate = queries.new_empty if self._max_pages is None else queries.new_zeros
        needs_merge = splits > 1 or sinks is not None
        means_dtype = torch.float32 if needs_merge else queries.dtype
        means = allocate((self._rows, heads * splits * width), dtype=means_dtype)
        log_totals = allocate(self._rows * heads * splits, dtype=torch.float32)
        is_fp8 = cache.keys.dtype is FP8
        self._launch(
            kernels.attend,
            (self._num_blocks, head_tiles, splits),
            queries,
            cache.keys,
            cache.values,
            metadata,
            means,
            log_totals,
            scale * cache.key_scale if is_fp8 else scale,
            cache.value_scale if is_fp8 else 1.0,
            queries.stride(0),
            heads,
            heads_per_kv,
            cache.window,
            float(soft_cap),
            key_view,
            value_view,
            TOKENS=self._block_tokens,
            HEADS=tiling.heads,
            KEYS=tiling.keys,
            KEY_DIMS=tiling.key_dims,
            VALUE_DIMS=tiling.value_dims,
            SPLITS=splits,
            num_warps=tiling.num_warps,
            num_stages=2,
        )
        if not needs_merge:
            return means
        out = queries.new_empty((self._rows, heads * width))
        self._launch(
            kernels.merge,
            (self._rows * heads,),
            means,
            log_totals,
            sinks,
            out,
            heads,
            width,
            DIMS=tiling.value_dims,
            SPLITS=splits,
        )
        return out
