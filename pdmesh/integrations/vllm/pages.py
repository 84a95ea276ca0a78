"""Packs and scatters one rank's share of vLLM's KV cache, on the cache's own device."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, takewhile

import torch
from torch import Tensor

from pdmesh.integrations.vllm.blocks import NULL_BLOCK, GroupBlocks
from pdmesh.kv.device import synchronize_stream
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.memory import allocate_bytes
from pdmesh.kv.views import TORCH_DTYPES, convert
from pdmesh.kv_transfer.pages import PageSpan, Staged
from pdmesh.kv_transfer.transport.base import TransportError


@dataclass(frozen=True)
class LayerRun:
    """The K or the V of layers that share a block table, and are evenly spaced in memory."""

    layers: list[int]
    """Their places in the cache group."""
    blocks: GroupBlocks
    view: Tensor
    """It is [block, layer, *token axes, head, *dim axes], and has bytes for fp8."""
    head_axis: int


@dataclass(frozen=True)
class StoredItem:
    """The K or the V of one cache group."""

    runs: list[LayerRun]
    scales: Tensor
    """The fp8 scale of each layer, as [layer, 1, 1, 1]."""
    dim_order: Tensor | None = None
    """Where vLLM keeps each of pdmesh's dims, if the two count them differently."""


class VllmPages:
    """`RankPages` in kv_transfer/pages.py says what each method means."""

    def __init__(self, geometry: Geometry, items: Sequence[Sequence[StoredItem]]) -> None:
        """`items` has K and any V for each of the geometry's groups."""
        self._geometry = geometry
        self._items = items
        self.device = items[0][0].runs[0].view.device
        # No peer may read vLLM's blocks. These only keep the staging region at its usual number.
        self.regions = [allocate_bytes(mmap.PAGESIZE, self.device) for _ in geometry.groups]

    @torch.inference_mode()
    def pack(self, spans: Sequence[tuple[PageSpan, Staged]]) -> None:
        for span, staged in spans:
            if self.num_dropped(span):
                raise TransportError(f"vLLM no longer has the KV of token {span.start}")
            for slab, values in zip(staged, self.read(span, staged[0].view.dtype), strict=True):
                slab.write(values)

    @torch.inference_mode()
    def scatter(self, spans: Sequence[tuple[PageSpan, Staged]]) -> None:
        for span, staged in spans:
            self._scatter_span(span, staged)

    def _scatter_span(self, span: PageSpan, staged: Staged) -> None:
        """It zeroes the rest of the last page: vLLM's kernels read that, and a NaN would spread."""
        num_tokens = len(span.pages) * self._page_size(span)
        for item, slab in zip(self._items[span.group], staged, strict=True):
            arrived = slab.read().view(item.runs[0].view.dtype)
            if item.dim_order is not None:
                arrived = arrived[..., item.dim_order.argsort()]
            num_layers, num_arrived, num_heads, head_dim = arrived.shape
            values = arrived.new_empty(num_layers, num_tokens, num_heads, head_dim)
            values[:, :num_arrived] = arrived
            values[:, num_arrived:] = 0
            for run in item.runs:
                self._write_run(run, span, values if len(item.runs) == 1 else values[run.layers])

    def read(self, span: PageSpan, dtype: torch.dtype) -> list[Tensor]:
        group = self._geometry.groups[span.group]
        stored_dtype = TORCH_DTYPES[self._geometry.for_group(group).dtype]
        items = []
        for item in self._items[span.group]:
            values = self._read_runs(item.runs, span)
            if item.dim_order is not None:
                values = values[..., item.dim_order]
            items.append(convert(values.view(stored_dtype), dtype, item.scales))
        return items

    def num_dropped(self, span: PageSpan) -> int:
        page_size = self._page_size(span)
        num_dropped = 0
        for run in self._items[span.group][0].runs:
            blocks = run.blocks.blocks_of(span.pages)
            num_null = sum(1 for _ in takewhile(NULL_BLOCK.__eq__, blocks))
            block_size = page_size // run.blocks.blocks_per_page
            num_dropped = max(num_dropped, num_null * block_size - span.start % page_size)
        return num_dropped

    def prefault(self, pool: int, start_page: int, end_page: int) -> None:
        """vLLM's cache is resident from the start."""

    def scratch(self) -> None:
        """The copies are torch's, which compile nothing."""

    @torch.inference_mode()
    def zero_blocks(self, block_ids: list[int]) -> None:
        """Returns once these blocks hold only zeros, in every layer."""
        for item in chain(*self._items):
            for run in item.runs:
                run.view[block_ids] = 0
        synchronize_stream(self.device)

    def _page_size(self, span: PageSpan) -> int:
        return self._geometry.for_group(self._geometry.groups[span.group]).page_size

    def _heads_of(self, run: LayerRun, span: PageSpan) -> Tensor:
        first_head = span.heads.start - self._geometry.groups[span.group].first_head
        return run.view.narrow(run.head_axis, first_head, len(span.heads))

    def _read_runs(self, runs: list[LayerRun], span: PageSpan) -> Tensor:
        """Returns [layer, token, head, dim]."""
        page_size = self._page_size(span)
        parts = []
        for run in runs:
            blocks = torch.tensor(run.blocks.blocks_of(span.pages), device=self.device)
            by_layer = self._heads_of(run, span)[blocks].transpose(0, 1)
            shape = len(run.layers), len(span.pages) * page_size, len(span.heads), -1
            tokens = by_layer.reshape(shape)
            parts.append(tokens.narrow(1, span.start % page_size, span.end - span.start))
        if len(runs) == 1:
            return parts[0]
        layers = torch.tensor([layer for run in runs for layer in run.layers])
        return torch.cat(parts)[layers.argsort()]

    def _write_run(self, run: LayerRun, span: PageSpan, values: Tensor) -> None:
        """`values` is whole pages, as [layer, token, head, dim]."""
        view = self._heads_of(run, span)
        blocks = run.blocks.blocks_of(span.pages)
        by_block = values.view(len(run.layers), len(blocks), *view.shape[2:]).transpose(0, 1)
        # Only blocks before a window, or after the prompt, can be missing.
        kept = [index for index, block in enumerate(blocks) if block != NULL_BLOCK]
        real = slice(min(kept, default=0), max(kept, default=-1) + 1)
        view[torch.tensor(blocks[real], dtype=torch.int64, device=self.device)] = by_block[real]
