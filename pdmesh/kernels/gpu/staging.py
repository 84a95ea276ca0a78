"""Packs and scatters staged KV, by copying tokens between any two views in all layers at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdmesh.kernels.gpu.launch import Launch
from pdmesh.kernels.gpu.views import dim_offsets, rows_as_pages, token_offsets, view_of
from pdmesh.kv.device import to_device
from pdmesh.kv.views import Slab, convert

TILE_ELEMENTS = 4096
INTEGERS_BY_BYTES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
"""Elements are copied as integers of their size, so that no bit changes."""


@triton.jit(do_not_specialize=["source_first", "target_first", "num_tokens"])
def copy_tokens(
    source: tl.tensor,
    target: tl.tensor,
    source_pages: tl.tensor,
    target_pages: tl.tensor,
    source_first: tl.int32,
    target_first: tl.int32,
    num_tokens: tl.int32,
    source_layer_stride: tl.constexpr,
    target_layer_stride: tl.constexpr,
    source_view: tl.constexpr,
    target_view: tl.constexpr,
    TOKENS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Copies a tile of TOKENS tokens and DIMS dims, of one head in one layer."""
    dim_tiles: tl.constexpr = (source_view.width + DIMS - 1) // DIMS
    tokens = tl.program_id(0) // dim_tiles * TOKENS + tl.arange(0, TOKENS)
    dims = tl.program_id(0) % dim_tiles * DIMS + tl.arange(0, DIMS)
    layer = tl.program_id(1).to(tl.int64)
    head = tl.program_id(2)
    is_live = tokens < num_tokens
    mask = is_live[:, None] & (dims < source_view.width)[None, :]
    source_rows = token_offsets(source_pages, source_first + tokens, is_live, head, source_view)
    target_rows = token_offsets(target_pages, target_first + tokens, is_live, head, target_view)
    source_offsets = source_rows[:, None] + dim_offsets(dims, source_view)[None, :]
    target_offsets = target_rows[:, None] + dim_offsets(dims, target_view)[None, :]
    source_offsets += layer * source_layer_stride
    target_offsets += layer * target_layer_stride
    tl.store(target + target_offsets, tl.load(source + source_offsets, mask), mask)


def _checked_shape(slab: Slab) -> tuple[int, int, int, int]:
    """Returns the numbers of tokens, layers, heads and dims, if the slab lies within its cache."""
    num_pages, num_layers, _, _, num_heads, _, _ = slab.view.shape
    view = view_of(slab.view[:, 0])
    fits = 0 <= slab.first_token <= len(slab.pages) * view.page_size - slab.num_tokens
    if not (fits and 0 <= min(slab.pages) <= max(slab.pages) < num_pages):
        raise ValueError("the tokens are not in this cache")
    return slab.num_tokens, num_layers, num_heads, view.width


def _as_integers(x: Tensor) -> Tensor:
    return x.view(INTEGERS_BY_BYTES[x.element_size()])


def _page_table(slab: Slab) -> Tensor:
    return to_device(torch.tensor(slab.pages, dtype=torch.int32), slab.view.device)


def _copy_bits(launch: Launch, source: Slab, target: Slab) -> None:
    shape = _checked_shape(source)
    if _checked_shape(target) != shape:
        raise ValueError(f"can't copy {shape} to {_checked_shape(target)}")
    tokens, layers, heads, width = shape
    tile_dims = min(triton.next_power_of_2(width), TILE_ELEMENTS)
    tile_tokens = TILE_ELEMENTS // tile_dims
    num_tiles = triton.cdiv(tokens, tile_tokens) * triton.cdiv(width, tile_dims)
    launch(
        copy_tokens,
        (num_tiles, layers, heads),
        _as_integers(source.view),
        _as_integers(target.view),
        _page_table(source),
        _page_table(target),
        source.first_token,
        target.first_token,
        tokens,
        source.view.stride(1),
        target.view.stride(1),
        view_of(source.view[:, 0]),
        view_of(target.view[:, 0]),
        TOKENS=tile_tokens,
        DIMS=tile_dims,
    )


def _as_slab(rows: Tensor) -> Slab:
    return Slab(rows_as_pages(rows), range(len(rows)), first_token=0, num_tokens=len(rows))


def copy(launch: Launch, source: Slab, target: Slab, scales: Tensor) -> None:
    """Copies a slab. torch makes any change of type, since the checksums assume its rounding."""
    if source.view.dtype is not target.view.dtype:
        rows = source.view.new_empty(_checked_shape(source))
        _copy_bits(launch, source, _as_slab(rows))
        converted = convert(rows, target.view.dtype, scales.transpose(0, 1))
        source = _as_slab(converted.contiguous())
    _copy_bits(launch, source, target)
