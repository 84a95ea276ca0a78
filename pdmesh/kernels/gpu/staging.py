"""Staging's gather and scatter: copies tokens between any two views, every layer at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdmesh.kernels.gpu.launch import Launch
from pdmesh.kernels.gpu.views import dim_offsets, rows_as_pages, token_offsets, view_of
from pdmesh.kv.device import to_device
from pdmesh.kv.views import Slab, convert

TILE_ELEMENTS = 4096
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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
    parts: tl.constexpr = (source_view.width + DIMS - 1) // DIMS
    tokens = tl.program_id(0) // parts * TOKENS + tl.arange(0, TOKENS)
    dims = tl.program_id(0) % parts * DIMS + tl.arange(0, DIMS)
    layer, head, is_live = tl.program_id(1).to(tl.int64), tl.program_id(2), tokens < num_tokens
    mask = is_live[:, None] & (dims < source_view.width)[None, :]
    from_ = token_offsets(source_pages, source_first + tokens, is_live, head, source_view)
    to = token_offsets(target_pages, target_first + tokens, is_live, head, target_view)
    from_ = from_[:, None] + dim_offsets(dims, source_view)[None, :] + layer * source_layer_stride
    to = to[:, None] + dim_offsets(dims, target_view)[None, :] + layer * target_layer_stride
    tl.store(target + to, tl.load(source + from_, mask), mask)


def _shape(slab: Slab) -> tuple[int, int, int, int]:
    """As [token, layer, head, dim]."""
    view = view_of(slab.view[:, 0])
    fits = 0 <= slab.first_token <= len(slab.pages) * view.page_size - slab.num_tokens
    if not (fits and 0 <= min(slab.pages) <= max(slab.pages) < len(slab.view)):
        raise ValueError("the tokens are not in this cache")
    return slab.num_tokens, slab.view.shape[1], slab.view.shape[4], view.width


def _move(launch: Launch, source: Slab, target: Slab) -> None:
    tokens, layers, heads, width = shape = _shape(source)
    if _shape(target) != shape:
        raise ValueError(f"can't copy {shape} to {_shape(target)}")
    dims, ends = min(triton.next_power_of_2(width), TILE_ELEMENTS), (source, target)
    launch(
        copy_tokens,
        (triton.cdiv(tokens, TILE_ELEMENTS // dims) * triton.cdiv(width, dims), layers, heads),
        *(end.view.view(INTEGERS[end.view.element_size()]) for end in ends),
        *(to_device(torch.tensor(end.pages, dtype=torch.int32), end.view.device) for end in ends),
        *(source.first_token, target.first_token, tokens),
        *(end.view.stride(1) for end in ends),
        *(view_of(end.view[:, 0]) for end in ends),
        TOKENS=TILE_ELEMENTS // dims,
        DIMS=dims,
    )


def _as_slab(rows: Tensor) -> Slab:
    return Slab(rows_as_pages(rows), range(len(rows)), 0, len(rows))


def copy(launch: Launch, source: Slab, target: Slab, scales: Tensor) -> None:
    """Types are converted by torch, whose rounding the checksums assume."""
    if source.view.dtype is not target.view.dtype:
        rows = source.view.new_empty(_shape(source))
        _move(launch, source, _as_slab(rows))
        source = _as_slab(convert(rows, target.view.dtype, scales.transpose(0, 1)).contiguous())
    _move(launch, source, target)
