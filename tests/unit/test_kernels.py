import itertools
import random

import pytest
import torch

from pdmesh.kernels.matrix import INT8_GROUP, to_int8
from pdmesh.kernels.reference import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.pool import KvPool
from pdmesh.kv.spans import NO_PAGE, Span
from pdmesh.kv.views import FP8, TORCH_DTYPES

CPU = torch.device("cpu")
EXACT = TorchKernels(CPU, torch.float64)
SCALES = (0.25, 0.03125)
WEIGHT_TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(found, exact):
    torch.testing.assert_close(found.double(), exact, atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize("dtype", [*WEIGHT_TYPES, torch.int8])
@pytest.mark.parametrize("kind", ["linear", "gated_linear"])
@pytest.mark.parametrize(("columns", "depth"), [(2, 1), (34, 17), (96, 64), (70, 272), (202, 2500)])
def test_linear_is_right_and_the_same_in_any_batch_and_build(builds, dtype, kind, columns, depth):
    weight, bias = torch.randn(columns, depth) / depth**0.5, torch.randn(columns)
    weight = to_int8(weight) if dtype is torch.int8 else weight.to(dtype)
    x = torch.randn(61, depth)
    residual = torch.randn(61, columns // (2 if kind == "gated_linear" else 1))
    whole = getattr(builds[0], kind)(weight, bias)(x, residual)
    close(whole, getattr(EXACT, kind)(weight, bias)(x.double(), residual.double()))
    for kernels in builds:
        layer = getattr(kernels, kind)(weight, bias)
        for rows in [*range(1, 14), 36, 37, 47, 61]:  # 37 and up make four tiles in AVX-512.
            assert torch.equal(layer(x[-rows:], residual[-rows:]), whole[-rows:]), kernels.name


def test_the_gate_is_finite_at_extreme_inputs(builds):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]])
    for kernels in builds:
        out = kernels.gated_linear(torch.ones(2, 1))(x)
        torch.testing.assert_close(out, torch.nn.functional.silu(x) * x)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_a_packed_weight_gives_back_its_rows(builds, dtype):
    weight = torch.randn(70, 9).to(dtype)
    ids = torch.randperm(70)
    assert torch.equal(builds[0].linear(weight).rows(ids), weight[ids].float())


def test_int8_is_within_half_a_step_and_gives_back_its_rows(builds):
    weight, ids = torch.randn(1100, 150), torch.randperm(1100)
    weight[3], weight[4, 70] = 0, 500
    rounded = to_int8(weight)
    steps = rounded.scales.repeat_interleave(INT8_GROUP, 1)[:, :150]
    assert ((rounded.dequantise() - weight).abs() <= 0.501 * steps).all()
    assert steps[4, 0] < 0.05 < steps[4, 70]  # An outlier coarsens only its own group.
    assert torch.equal(builds[0].linear(rounded).rows(ids), rounded.dequantise()[ids])


def test_every_finite_float16_is_widened_exactly(builds):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weight = weight[weight.isfinite()][:, None]
    for kernels in builds:
        assert torch.equal(kernels.linear(weight)(torch.ones(1, 1)), weight.T.float())


@pytest.mark.parametrize("width", [6, 64, 100])
def test_norm_and_rotation_are_right_and_the_same_in_every_build(builds, width):
    x, weight, cos_sin = torch.randn(5, 3, width), torch.randn(width), torch.randn(5, width)

    def apply(kernels, dtype):
        out = kernels.rms_norm(x.to(dtype), weight.to(dtype), 1e-5)
        kernels.rotate(out[:, 1:], cos_sin.to(dtype))
        kernels.rotate(out[:, :1], cos_sin[:, :4].to(dtype).contiguous())
        return out + kernels.sigmoid(x * 40) + kernels.exp(x)

    first = apply(builds[0], torch.float32)
    close(first, apply(TorchKernels(CPU, torch.float32), torch.float32).double())
    assert all(torch.equal(apply(kernels, torch.float32), first) for kernels in builds)


def attend_in_chunks(kernels, geometry, q, k, v, ends, sinks):
    """One sequence on shuffled pages, in a pool that is otherwise full of NaN."""
    num_pages = geometry.pages_for(len(q)) + 2
    pool = KvPool(geometry, [num_pages], CPU, [[(1.0, 1.0), SCALES]])
    pool.regions[0].fill_(255)
    cache, pages, out = pool.layers[0][1], [random.sample(range(num_pages), num_pages)], []
    for start, end in itertools.pairwise([0, *ends]):
        gone = geometry.pools[0].first_live_token(start) // geometry.page_size
        pages[0][:gone] = [NO_PAGE] * gone
        attention = kernels.attention([Span(start, end, pages)], geometry.page_size)
        attention.write(cache, k[start:end], v[start:end])
        out.append(attention.attend(cache, q[start:end], 0.3, sinks))
    return torch.cat(out)


@pytest.mark.parametrize("dtype", list(KvDtype))
@pytest.mark.parametrize(
    ("heads", "group"),
    [
        (6, CacheGroup(2, 2, 64, 64)),
        (5, CacheGroup(2, 1, 24, 40)),
        (2, CacheGroup(2, 2, 16, 16, window=70)),
        (7, CacheGroup(2, 1, 128, 80, window=5)),
    ],
)
def test_attention_is_right_and_the_same_for_any_chunk_page_and_layout(builds, dtype, heads, group):
    length = 203
    q = torch.randn(length, heads, group.key_dim)
    k, v = (torch.randn(length, group.num_heads, d) for d in (group.key_dim, group.value_dim))
    sinks = torch.randn(heads) * 2 if heads > 5 else None
    plain = Geometry(16, Layout.NHD, dtype, (group,))
    whole = attend_in_chunks(builds[0], plain, q, k, v, [length], sinks)

    share, stored = heads // group.num_heads, TORCH_DTYPES[dtype]
    keys, values = (
        ((x / scale).to(stored).double() * scale).repeat_interleave(share, 1)
        for x, scale in zip((k, v), SCALES if stored is FP8 else (1, 1), strict=True)
    )
    back = torch.arange(length)[:, None] - torch.arange(length)
    scores = torch.einsum("qhd,khd->hqk", q.double(), keys) * 0.3
    scores[:, (back < 0) | (back >= (group.window or length))] = -torch.inf
    weights = scores.exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    exact = torch.einsum("hqk,khd->qhd", weights / total, values).flatten(1)
    close(whole, exact)

    shapes = [(1, Layout.NHD), (7, Layout.HND), (24, Layout.VECTORIZED_5D), (256, Layout.HND)]
    if stored is FP8:  # Its vectors have 16 elements, which not every head is a multiple of.
        shapes[2] = (48, Layout.NHD if group.key_dim % 16 else Layout.VECTORIZED_5D)
    for page_size, layout in shapes:
        geometry = Geometry(page_size, layout, dtype, (group,))
        ends = [1, 63, 64, 65, 66, 190, *range(191, length + 1)]
        close(attend_in_chunks(EXACT, geometry, q.double(), k, v, ends, sinks), exact)
        for kernels in builds:
            assert torch.equal(attend_in_chunks(kernels, geometry, q, k, v, ends, sinks), whole)


def test_what_would_reach_outside_a_tensor_is_refused(builds):
    kernels = builds[0]
    with pytest.raises(ValueError, match="expected contiguous float32"):
        kernels.linear(torch.ones(4, 8))(torch.ones(2, 7))
    geometry = Geometry(16, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 8, 8),))
    cache, x = KvPool(geometry, [2], CPU).layers[0][0], torch.ones(1, 1, 8)
    with pytest.raises(ValueError, match="don't fit"):
        kernels.attention([Span(16, 17, [[0]])], 16).write(cache, x, x)
    for page in (2, NO_PAGE):
        with pytest.raises(ValueError, match="not in this cache"):
            kernels.attention([Span(0, 1, [[page]])], 16).write(cache, x, x)
