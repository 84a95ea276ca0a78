"""Causal attention over paged K and V, with a running softmax.

A program takes a *block* of one sequence's tokens, with query heads of one KV head. `metadata`
lists the blocks, and then the sequences' page tables. A block is four numbers: its first row, its
number of rows, its first position, and where in `metadata` its page table starts. A block with no
rows does nothing, which is how a batch is padded.
"""

import triton
import triton.language as tl

from pdmesh.kernels.gpu.float_formats import encode_e4m3
from pdmesh.kernels.gpu.views import dim_offsets, token_offsets

BLOCK_FIELDS = tl.constexpr(4)
LOWEST = tl.constexpr(-1e30)
"""The running maximum starts here. From -inf, a row with no visible key would give NaN."""


@triton.jit
def _load_block(metadata: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's first row, number of rows, first position and page table."""
    block = metadata + BLOCK_FIELDS * tl.program_id(0)
    return tl.load(block), tl.load(block + 1), tl.load(block + 2), metadata + tl.load(block + 3)


@triton.jit
def write_rows(
    x: tl.tensor,
    cache: tl.tensor,
    metadata: tl.tensor,
    fp8_scale: tl.float32,
    row_stride: tl.constexpr,
    view: tl.constexpr,
    TOKENS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Stores one head of a block's rows of K or V in their pages. A cache of bytes is fp8."""
    first_row, num_rows, start, page_table = _load_block(metadata)
    head = tl.program_id(1)
    tokens = tl.arange(0, TOKENS)
    dims = tl.arange(0, DIMS)
    is_live = tokens < num_rows
    mask = is_live[:, None] & (dims < view.width)[None, :]
    rows = (first_row + tokens).to(tl.int64)
    values = tl.load(x + rows[:, None] * row_stride + head * view.width + dims[None, :], mask)
    if cache.dtype.element_ty == tl.uint8:
        values = encode_e4m3(tl.div_rn(values.to(tl.float32), fp8_scale))
    offsets = token_offsets(page_table, start + tokens, is_live, head, view)
    tl.store(cache + offsets[:, None] + dim_offsets(dims, view)[None, :], values, mask)


@triton.jit
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    metadata: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    key_scale: tl.float32,
    value_scale: tl.float32,
    row_stride: tl.constexpr,
    heads: tl.constexpr,
    heads_per_kv: tl.constexpr,
    window: tl.constexpr,
    soft_cap: tl.constexpr,
    key_view: tl.constexpr,
    value_view: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Attends over one split of the keys, for TOKENS tokens and HEADS query heads.

    For each [row, head, split] it writes the weighted mean of the split's values to `means`, and
    the logarithm of the sum of their weights to `log_totals`.
    """
    first_row, num_rows, start, page_table = _load_block(metadata)
    split = tl.program_id(2)
    tiles_per_kv: tl.constexpr = (heads_per_kv + HEADS - 1) // HEADS
    kv_head = tl.program_id(1) // tiles_per_kv
    # Each query of the tile is one head of one token.
    query = tl.arange(0, TOKENS * HEADS)
    token = query // HEADS
    head_in_kv = tl.program_id(1) % tiles_per_kv * HEADS + query % HEADS
    is_query = (token < num_rows) & (head_in_kv < heads_per_kv)
    row = (first_row + token).to(tl.int64)
    head = kv_head * heads_per_kv + head_in_kv
    position = start + token
    query_pointers = queries + row * row_stride + head * key_view.width

    first = start * 0  # This zero has the type of `start`.
    end = start + num_rows
    if window > 0:  # Tokens that have left the window may have lost their pages.
        first = tl.maximum(first, start + 1 - window)
    split_keys = tl.cdiv(end - first, SPLITS * KEYS) * KEYS
    first += split * split_keys
    end = tl.minimum(end, first + split_keys)

    key_width: tl.constexpr = key_view.width
    value_dims = tl.arange(0, VALUE_DIMS)
    has_value = value_dims < value_view.width
    peak = tl.full([TOKENS * HEADS], LOWEST, tl.float32)
    total = tl.zeros([TOKENS * HEADS], tl.float32)
    weighted = tl.zeros([TOKENS * HEADS, VALUE_DIMS], tl.float32)
    for first_key in range(first, end, KEYS):
        key_positions = first_key + tl.arange(0, KEYS)
        is_live = key_positions < end
        key_pointers = keys + token_offsets(page_table, key_positions, is_live, kv_head, key_view)
        scores = tl.zeros([TOKENS * HEADS, KEYS], tl.float32)
        for first_dim in tl.static_range(0, key_width, KEY_DIMS):
            dims = first_dim + tl.arange(0, KEY_DIMS)
            has_dim = dims < key_view.width
            q = tl.load(
                query_pointers[:, None] + dims[None, :], is_query[:, None] & has_dim[None, :], 0.0
            )
            k = tl.load(
                key_pointers[None, :] + dim_offsets(dims, key_view)[:, None],
                is_live[None, :] & has_dim[:, None],
                0.0,
            )
            scores = tl.dot(q, k.to(q.dtype), scores, input_precision="ieee")
        distance = position[:, None] - key_positions[None, :]
        is_visible = is_live[None, :] & (distance >= 0)
        if window > 0:
            is_visible &= distance < window
        scores *= key_scale
        if soft_cap > 0:  # This is soft_cap * tanh(scores / soft_cap).
            scores = soft_cap * (2 * tl.sigmoid(scores * (2 / soft_cap)) - 1)
        scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        rescale = tl.exp(peak - new_peak)
        value_pointers = values + token_offsets(
            page_table, key_positions, is_live, kv_head, value_view
        )
        v = tl.load(
            value_pointers[:, None] + dim_offsets(value_dims, value_view)[None, :],
            is_live[:, None] & has_value[None, :],
            0.0,
        ).to(queries.dtype.element_ty)
        weighted = tl.dot(
            weights.to(v.dtype), v, weighted * rescale[:, None], input_precision="ieee"
        )
        total = total * rescale + tl.sum(weights, 1)
        peak = new_peak

    total = tl.where(total > 0, total, 1.0)  # This split may have had no key for the row.
    out = (row * heads + head) * SPLITS + split
    mean = weighted * (value_scale / total)[:, None]
    tl.store(log_totals + out, peak + tl.log(total), is_query)
    tl.store(
        means + out[:, None] * value_view.width + value_dims[None, :],
        mean.to(means.dtype.element_ty),
        is_query[:, None] & has_value[None, :],
    )


@triton.jit
def merge(
    means: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Joins the splits of one head of one row, and adds the head's sink if there are sinks."""
    index = tl.program_id(0).to(tl.int64)
    splits = index * SPLITS + tl.arange(0, SPLITS)
    dims = tl.arange(0, DIMS)
    has_dim = dims < width
    logs = tl.load(log_totals + splits)
    peak = tl.max(logs, 0)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + index % heads).to(tl.float32) - peak)
    split_means = tl.load(means + splits[:, None] * width + dims[None, :], has_dim[None, :], 0.0)
    mean = tl.sum(split_means * weights[:, None], 0) / total
    tl.store(out + index * width + dims, mean.to(out.dtype.element_ty), has_dim)
