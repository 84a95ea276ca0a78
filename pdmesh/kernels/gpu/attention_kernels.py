"""Causal attention over paged K and V, with a running softmax.

A program takes a block of one sequence's tokens, with the query heads of one KV head. A block
is four numbers: its first row, its rows, its first position, and where its page table starts.
One with no rows does nothing, which is how a batch is padded.
"""

import triton
import triton.language as tl

from pdmesh.kernels.gpu.views import dim_offsets, token_offsets

LOWEST = tl.constexpr(-1e30)


@triton.jit
def write_rows(
    x: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    row_stride: tl.constexpr,
    view: tl.constexpr,
    TOKENS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    block, head = blocks + 4 * tl.program_id(0), tl.program_id(1)
    tokens, dims = tl.arange(0, TOKENS), tl.arange(0, DIMS)
    is_live = tokens < tl.load(block + 1)
    mask = is_live[:, None] & (dims < view.width)[None, :]
    rows = (tl.load(block) + tokens).to(tl.int64)
    values = tl.load(x + rows[:, None] * row_stride + head * view.width + dims[None, :], mask)
    table = pages + tl.load(block + 3)
    places = token_offsets(table, tl.load(block + 2) + tokens, is_live, head, view)
    tl.store(cache + places[:, None] + dim_offsets(dims, view)[None, :], values, mask)


@triton.jit
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    key_scale: tl.float32,
    value_scale: tl.float32,
    row_stride: tl.constexpr,
    heads: tl.constexpr,
    share: tl.constexpr,
    window: tl.constexpr,
    key_view: tl.constexpr,
    value_view: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Writes [row, head, split]: the weighted mean of that part of the values, and its weight."""
    block, split = blocks + 4 * tl.program_id(0), tl.program_id(2)
    first_row, num_rows, start = tl.load(block), tl.load(block + 1), tl.load(block + 2)
    table = pages + tl.load(block + 3)
    groups: tl.constexpr = (share + HEADS - 1) // HEADS
    kv_head, lanes = tl.program_id(1) // groups, tl.arange(0, TOKENS * HEADS)
    token, member = lanes // HEADS, tl.program_id(1) % groups * HEADS + lanes % HEADS
    is_asked = (token < num_rows) & (member < share)
    row, head, position = (first_row + token).to(tl.int64), kv_head * share + member, start + token
    own_queries = queries + row * row_stride + head * key_view.width

    first, end = start * 0, start + num_rows
    if window > 0:  # Tokens that have left the window may have lost their pages.
        first = tl.maximum(first, start + 1 - window)
    part = tl.cdiv(end - first, SPLITS * KEYS) * KEYS
    first += split * part
    end = tl.minimum(end, first + part)

    key_width: tl.constexpr = key_view.width
    value_dims = tl.arange(0, VALUE_DIMS)
    has_value = value_dims < value_view.width
    peak = tl.full([TOKENS * HEADS], LOWEST, tl.float32)
    total = tl.zeros([TOKENS * HEADS], tl.float32)
    weighted = tl.zeros([TOKENS * HEADS, VALUE_DIMS], tl.float32)
    for at in range(first, end, KEYS):
        seen = at + tl.arange(0, KEYS)
        is_live = seen < end
        key_places = keys + token_offsets(table, seen, is_live, kv_head, key_view)
        scores = tl.zeros([TOKENS * HEADS, KEYS], tl.float32)
        for first_dim in tl.static_range(0, key_width, KEY_DIMS):
            dims = first_dim + tl.arange(0, KEY_DIMS)
            has_dim = dims < key_view.width
            q = tl.load(
                own_queries[:, None] + dims[None, :], is_asked[:, None] & has_dim[None, :], 0.0
            )
            k = tl.load(
                key_places[None, :] + dim_offsets(dims, key_view)[:, None],
                is_live[None, :] & has_dim[:, None],
                0.0,
            )
            scores = tl.dot(q, k.to(q.dtype), scores, input_precision="ieee")
        back = position[:, None] - seen[None, :]
        is_visible = is_live[None, :] & (back >= 0)
        if window > 0:
            is_visible &= back < window
        scores = tl.where(is_visible, scores * key_scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value_places = values + token_offsets(table, seen, is_live, kv_head, value_view)
        v = tl.load(
            value_places[:, None] + dim_offsets(value_dims, value_view)[None, :],
            is_live[:, None] & has_value[None, :],
            0.0,
        ).to(queries.dtype.element_ty)
        weighted = tl.dot(
            weights.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee"
        )
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)

    total = tl.where(total > 0, total, 1.0)  # This part may have had no key for the row.
    out = (row * heads + head) * SPLITS + split
    mean = weighted * (value_scale / total)[:, None]
    tl.store(log_totals + out, peak + tl.log(total), is_asked)
    tl.store(
        means + out[:, None] * value_view.width + value_dims[None, :],
        mean.to(means.dtype.element_ty),
        is_asked[:, None] & has_value[None, :],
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
    """Joins one row's and head's parts, and its sink if there are any."""
    index = tl.program_id(0).to(tl.int64)
    parts, dims = index * SPLITS + tl.arange(0, SPLITS), tl.arange(0, DIMS)
    logs = tl.load(log_totals + parts)
    peak = tl.max(logs, 0)
    weights = tl.exp(logs - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + index % heads).to(tl.float32) - peak)
    found = tl.load(means + parts[:, None] * width + dims[None, :], (dims < width)[None, :], 0.0)
    mean = tl.sum(found * weights[:, None], 0) / total
    tl.store(out + index * width + dims, mean.to(out.dtype.element_ty), dims < width)
