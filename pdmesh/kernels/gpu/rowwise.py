"""The small operations on one token's row, each fused into one kernel."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.float32,
    row_stride: tl.constexpr,
    head_stride: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Normalises one head of [row, head, dim], into a contiguous `out`."""
    index = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, DIMS)
    has_dim = dims < width
    source = x + index // heads * row_stride + index % heads * head_stride
    wide = tl.load(source + dims, has_dim, 0.0).to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide, 0) / width + epsilon)).to(x.dtype.element_ty)
    tl.store(out + index * width + dims, normed * tl.load(weight + dims, has_dim), has_dim)


@triton.jit
def rotate(
    x: tl.tensor,
    cos_sin: tl.tensor,
    row_stride: tl.constexpr,
    head_stride: tl.constexpr,
    heads: tl.constexpr,
    pairs: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Applies RoPE to one row, in place. Element i is paired with element i + `pairs`."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEADS)
    pair = tl.arange(0, PAIRS)
    angles = cos_sin + row * 2 * pairs + pair
    cos = tl.load(angles, pair < pairs).to(tl.float32)[None, :]
    sin = tl.load(angles + pairs, pair < pairs).to(tl.float32)[None, :]
    pointers = x + row * row_stride + head[:, None] * head_stride + pair[None, :]
    mask = (head < heads)[:, None] & (pair < pairs)[None, :]
    first = tl.load(pointers, mask).to(tl.float32)
    second = tl.load(pointers + pairs, mask).to(tl.float32)
    tl.store(pointers, (first * cos - second * sin).to(x.dtype.element_ty), mask)
    tl.store(pointers + pairs, (second * cos + first * sin).to(x.dtype.element_ty), mask)


@triton.jit
def silu_gate(x: tl.tensor, out: tl.tensor, width: tl.constexpr, DIMS: tl.constexpr) -> None:
    """Multiplies silu of each row's first half by its second half."""
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    pointers = x + row * 2 * width + dims
    has_dim = dims < width
    first = tl.load(pointers, has_dim, 0.0).to(tl.float32)
    second = tl.load(pointers + width, has_dim, 0.0).to(tl.float32)
    gated = first * tl.sigmoid(first) * second
    tl.store(out + row * width + dims, gated.to(x.dtype.element_ty), has_dim)


@triton.jit
def sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    gate_row_stride: tl.constexpr,
    gate_dim_stride: tl.constexpr,
    width: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    dims = tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    has_dim = dims < width
    values = tl.load(x + row * width + dims, has_dim, 0.0).to(tl.float32)
    gates = tl.load(gate + row * gate_row_stride + dims * gate_dim_stride, has_dim, 0.0)
    gated = values * tl.sigmoid(gates.to(tl.float32))
    tl.store(out + row * width + dims, gated.to(x.dtype.element_ty), has_dim)
