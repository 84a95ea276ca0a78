"""The native CPU kernels: close to float64, and equal to the bit in any batch or build."""

import itertools
import random

import pytest
import torch

from pdmesh.kernels.cpu.precision import FLOAT32, Precision
from pdmesh.kernels.quantise import INT8_GROUP, to_int8
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import NO_PAGE, TokenSpan
from pdmesh.kv.views import FP8, TORCH_DTYPES
from tests.support.builds import builds_for
from tests.support.quantise import halves

CPU = torch.device("cpu")
FLOAT64_KERNELS = TorchKernels(CPU, torch.float64)
SCALES = (0.25, 0.03125)
SOFTMAX_SCALE = 0.3
WEIGHT_TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(found, exact):
    torch.testing.assert_close(found.double(), exact, atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize("dtype", [*WEIGHT_TYPES, torch.int8])
@pytest.mark.parametrize("gated", [False, True], ids=["linear", "gated_linear"])
@pytest.mark.parametrize(("columns", "depth"), [(2, 1), (34, 17), (96, 64), (70, 272), (202, 2500)])
def test_linear_is_right_and_the_same_in_any_batch_and_build(builds, dtype, gated, columns, depth):
    weight = torch.randn(columns, depth) / depth**0.5
    bias = torch.randn(columns)
    weight = to_int8(weight) if dtype is torch.int8 else weight.to(dtype)
    x = torch.randn(61, depth)
    residual = torch.randn(61, columns // 2 if gated else columns)

    def layer_on(kernels):
        if gated:
            return kernels.gated_linear(*halves(weight), bias)
        return kernels.linear(weight, bias)

    whole = layer_on(builds[0])(x, residual)
    assert_close(whole, layer_on(FLOAT64_KERNELS)(x.double(), residual.double()))
    for kernels in builds:
        layer = layer_on(kernels)
        for rows in [*range(1, 14), 36, 37, 47, 61]:  # 37 rows or more make four tiles in AVX-512.
            assert torch.equal(layer(x[-rows:], residual[-rows:]), whole[-rows:]), kernels.name


def test_gated_linear_is_finite_at_extreme_inputs(builds):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]])
    for kernels in builds:
        out = kernels.gated_linear(*torch.ones(2, 1, 1))(x)
        torch.testing.assert_close(out, torch.nn.functional.silu(x) * x)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_an_embedding_lookup_returns_the_rows_of_a_packed_weight(builds, dtype):
    weight = torch.randn(70, 9).to(dtype)
    ids = torch.randperm(70)
    assert torch.equal(builds[0].linear(weight).rows(ids), weight[ids].float())


def test_int8_weights_round_within_half_a_step_and_serve_embedding_lookups(builds):
    weight = torch.randn(1100, 150)
    ids = torch.randperm(1100)
    weight[3] = 0
    weight[4, 70] = 500
    rounded = to_int8(weight)
    steps = rounded.scales.repeat_interleave(INT8_GROUP, 1)[:, :150]
    assert ((rounded.dequantise() - weight).abs() <= 0.501 * steps).all()
    assert steps[4, 0] < 0.05 < steps[4, 70]  # An outlier coarsens only its own group.
    assert torch.equal(builds[0].linear(rounded).rows(ids), rounded.dequantise()[ids])


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_a_weight_may_be_a_slice_or_a_transpose_of_another(builds, dtype):
    whole = torch.randn(90, 100).to(dtype)
    for kernels in builds:
        for weight in (whole[3:73, 5:58], whole.T, whole[::2, ::3]):
            ids = torch.arange(len(weight))
            assert torch.equal(kernels.linear(weight).rows(ids), weight.float())


def test_every_finite_float16_is_widened_exactly(builds):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weight = weight[weight.isfinite()][:, None]
    for kernels in builds:
        assert torch.equal(kernels.linear(weight)(torch.ones(1, 1)), weight.T.float())


@pytest.mark.parametrize("width", [6, 64, 100])
def test_norm_and_rotation_are_right_and_the_same_in_every_build(builds, width):
    x = torch.randn(5, 3, width)
    weight = torch.randn(width)
    cos_sin = torch.randn(5, width)

    def apply(kernels, dtype):
        out = kernels.rms_norm(x.to(dtype), weight.to(dtype), 1e-5)
        kernels.rotate(out[:, 1:], cos_sin.to(dtype))
        kernels.rotate(out[:, :1], cos_sin[:, :4].to(dtype).contiguous())
        return out + kernels.sigmoid(x * 40)

    first = apply(builds[0], torch.float32)
    assert_close(first, apply(TorchKernels(CPU, torch.float32), torch.float32).double())
    assert all(torch.equal(apply(kernels, torch.float32), first) for kernels in builds)


def attend_in_chunks(kernels, geometry, q, k, v, ends, sinks, soft_cap):
    """Attends for one sequence on shuffled pages, in a cache that is otherwise full of NaN."""
    num_pages = geometry.pages_for(len(q)) + 2
    kv_memory = KvMemory(geometry, [num_pages], CPU, [[(1.0, 1.0), SCALES]])
    kv_memory.regions[0].fill_(255)
    cache = kv_memory.layers[0][1]
    pages = [random.sample(range(num_pages), num_pages)]
    out = []
    for start, end in itertools.pairwise([0, *ends]):
        expired = geometry.pools[0].first_live_token(start) // geometry.page_size
        pages[0][:expired] = [NO_PAGE] * expired
        attention = kernels.attention([TokenSpan(start, end, pages)], geometry.page_size)
        attention.write(cache, k[start:end], v[start:end])
        out.append(attention.attend(cache, q[start:end], SOFTMAX_SCALE, sinks, soft_cap))
    return torch.cat(out)


def exact_attention(q, k, v, cache_dtype, window, sinks, soft_cap):
    """Computes attention by its definition in float64, with K and V rounded as the cache's are."""
    length, heads, _ = q.shape
    heads_per_kv = heads // k.shape[1]
    key_scale, value_scale = SCALES if cache_dtype is FP8 else (1, 1)

    def as_cached(x, scale):
        return ((x / scale).to(cache_dtype).double() * scale).repeat_interleave(heads_per_kv, 1)

    distance = torch.arange(length)[:, None] - torch.arange(length)
    scores = torch.einsum("qhd,khd->hqk", q.double(), as_cached(k, key_scale)) * SOFTMAX_SCALE
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores[:, (distance < 0) | (distance >= (window or length))] = -torch.inf
    weights = scores.exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total += sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / total, as_cached(v, value_scale)).flatten(1)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [*((dtype, FLOAT32) for dtype in KvDtype), (KvDtype.BFLOAT16, Precision(torch.bfloat16))],
    ids=[*KvDtype, "bfloat16 products"],
)
@pytest.mark.parametrize(
    ("heads", "group", "soft_cap"),
    [
        (6, CacheGroup(2, 2, 64, 64), 0.0),
        (5, CacheGroup(2, 1, 24, 40), 0.0),
        (2, CacheGroup(2, 2, 16, 16, window=70), 0.0),
        (7, CacheGroup(2, 1, 128, 80, window=5), 0.0),
        (4, CacheGroup(2, 2, 32, 32), 1.5),
        (6, CacheGroup(2, 2, 32, 32, window=70), 3.0),
    ],
)
def test_attention_is_right_and_the_same_for_any_chunk_page_and_layout(
    dtype, precision, heads, group, soft_cap
):
    builds = builds_for(precision)
    length = 203
    q = torch.randn(length, heads, group.key_dim)
    k = torch.randn(length, group.num_heads, group.key_dim)
    v = torch.randn(length, group.num_heads, group.value_dim)
    sinks = torch.randn(heads) * 2 if heads > 5 else None
    plain = Geometry(16, Layout.NHD, dtype, (group,))
    whole = attend_in_chunks(builds[0], plain, q, k, v, [length], sinks, soft_cap)

    exact = exact_attention(q, k, v, TORCH_DTYPES[dtype], group.window, sinks, soft_cap)
    if precision is FLOAT32:
        assert_close(whole, exact)
    else:
        assert 1e-3 < (whole - exact).abs().max() < 0.05

    shapes = [(1, Layout.NHD), (7, Layout.HND), (24, Layout.VECTORIZED_5D), (256, Layout.HND)]
    if dtype is KvDtype.FP8_E4M3:  # An fp8 vector has 16 elements, which not every head fills.
        shapes[2] = (48, Layout.NHD if group.key_dim % 16 else Layout.VECTORIZED_5D)
    for page_size, layout in shapes:
        geometry = Geometry(page_size, layout, dtype, (group,))
        ends = [1, 63, 64, 65, 66, 190, *range(191, length + 1)]
        assert_close(
            attend_in_chunks(FLOAT64_KERNELS, geometry, q.double(), k, v, ends, sinks, soft_cap),
            exact,
        )
        for kernels in builds:
            found = attend_in_chunks(kernels, geometry, q, k, v, ends, sinks, soft_cap)
            assert torch.equal(found, whole)


def test_native_kernels_refuse_shapes_and_pages_that_would_reach_outside_a_tensor(builds):
    kernels = builds[0]
    with pytest.raises(ValueError, match="expected contiguous float32"):
        kernels.linear(torch.ones(4, 8))(torch.ones(2, 7))
    geometry = Geometry(16, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 8, 8),))
    cache = KvMemory(geometry, [2], CPU).layers[0][0]
    x = torch.ones(1, 1, 8)
    with pytest.raises(ValueError, match="don't fit"):
        kernels.attention([TokenSpan(16, 17, [[0]])], 16).write(cache, x, x)
    for page in (2, NO_PAGE):
        with pytest.raises(ValueError, match="not in this cache"):
            kernels.attention([TokenSpan(0, 1, [[page]])], 16).write(cache, x, x)
