"""Each Triton kernel against the torch reference."""

import itertools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdmesh.kernels.reference import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.pool import KvPool
from pdmesh.kv.spans import NO_PAGE, Span
from pdmesh.kv.views import Copy, Slab

PAGES = 40
SCALES = [[(1.0, 1.0), (0.25, 0.03125)]]
SHAPES = {
    "grouped": (6, CacheGroup(2, 2, 32, 32)),
    "window with sinks": (5, CacheGroup(2, 1, 96, 48, window=21)),
    "latent": (20, CacheGroup(2, 1, 80, 64, kind=GroupKind.LATENT)),
}


def pool_of(device, page_size, layout, dtype, group):
    """Full of NaN, so that a stray read shows."""
    pool = KvPool(Geometry(page_size, layout, dtype, (group,)), [PAGES], device, SCALES)
    pool.regions[0].fill_(255)
    return pool


def check_attention(kernels, shape, layout, kv_dtype, tolerance):
    (heads, group), device, dtype = SHAPES[shape], kernels.device, kernels.dtype
    pools = [pool_of(device, 16, layout, kv_dtype, group) for _ in range(2)]
    both = kernels, TorchKernels(device, dtype)
    pages = random.Random(0).sample(range(PAGES), PAGES)
    sinks = torch.randn(heads).to(device, dtype) if group.window else None
    # Two prompts; the rest of one beside an answer; then answers alone, which split their keys.
    for ends in [[(0, 50), (0, 3)], [(50, 69), (3, 4)], [(69, 70), (4, 5)]]:
        spans = []
        for index, (start, end) in enumerate(ends):
            gone = pools[0].geometry.pools[0].first_live_token(start) // 16
            spans.append(Span(start, end, [[NO_PAGE] * gone + pages[index::2][gone:]]))
        rows = sum(span.rows for span in spans)
        sizes = (
            (heads, group.key_dim),
            (group.num_heads, group.key_dim),
            (group.num_heads, group.value_dim),
        )
        q, k, v = (torch.randn(rows, 2, *size).to(device, dtype)[:, 0] for size in sizes)
        found = []
        for each, pool in zip(both, pools, strict=True):
            attention = each.attention(spans, 16)
            attention.write(pool.layers[0][1], k, None if shape == "latent" else v)
            found.append(attention.attend(pool.layers[0][1], q, 0.2, sinks))
        torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)
        assert torch.equal(*(pool.regions[0] for pool in pools))


@pytest.mark.parametrize("layout", list(Layout))
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_in_each_layout(triton, shape, layout):
    check_attention(triton(), shape, layout, KvDtype.FLOAT32, 1e-4)


@pytest.mark.parametrize("kv_dtype", [KvDtype.BFLOAT16, KvDtype.FLOAT16, KvDtype.FP8_E4M3])
@pytest.mark.slow
def test_attention_over_each_narrow_type(triton, half, kv_dtype):
    check_attention(triton(), "window with sinks", Layout.VECTORIZED_5D, kv_dtype, 1e-4)
    check_attention(triton(half), "grouped", Layout.NHD, kv_dtype, 0.04)


@pytest.mark.parametrize(
    ("layouts", "dtypes"),
    [(pair, [KvDtype.BFLOAT16] * 2) for pair in itertools.product(Layout, repeat=2)]
    + [
        ((Layout.NHD, Layout.VECTORIZED_5D), pair)
        for pair in itertools.product([KvDtype.FLOAT32, KvDtype.FP8_E4M3], repeat=2)
    ],
)
def test_staging_copies_some_heads_between_any_two_geometries(triton, device, layouts, dtypes):
    group, results = CacheGroup(2, 3, 48, 16), []
    source = pool_of(device, 16, layouts[0], dtypes[0], group)
    for view in source.views[0]:
        view.copy_(torch.randn(view.shape))
    for kernels in triton(), TorchKernels(device, torch.float32):
        target = pool_of(device, 32, layouts[1], dtypes[1], group)
        halves = zip(source.views[0], target.views[0], source.scales[0], strict=True)
        kernels.copy_tokens(
            [
                Copy(
                    Slab(a.narrow(4, 1, 2), [9, 2, 5, 30, 7], 5, 70),
                    Slab(b.narrow(4, 0, 2), [4, 1, 8], 21, 70),
                    scales,
                )
                for a, b, scales in halves
            ]
        )
        results.append(target.regions[0])
    assert torch.equal(*results)
    assert (results[0] != 255).any()


def test_staging_copies_a_recurrent_state(triton, device):
    group = CacheGroup(2, 2, 5000, 0, kind=GroupKind.STATE, dtype=KvDtype.FLOAT32)
    pool = pool_of(device, 16, Layout.NHD, KvDtype.FLOAT32, group)
    (view,) = pool.views[0]
    view[3] = torch.randn(view[3].shape)
    triton().copy_tokens([Copy(Slab(view, [3], 0, 1), Slab(view, [7], 0, 1), pool.scales[0][0])])
    assert torch.equal(view[7], view[3])
    assert view[[6, 8]].isnan().all()


@pytest.mark.parametrize("is_narrow", [False, True])
def test_norm_rotation_and_gate(triton, device, half, is_narrow):
    dtype, tolerance = (half, 0.05) if is_narrow else (torch.float32, 1e-4)
    x, norm, cos_sin = (torch.randn(s).to(device, dtype) for s in [(5, 4, 100), (100,), (5, 24)])
    weight, found = torch.randn(2200, 400) / 40, []
    for kernels in triton(dtype), TorchKernels(device, dtype):
        out = kernels.rms_norm(x, norm, 1e-5)
        kernels.rotate(out[:, 1:], cos_sin)
        found.append([out, kernels.gated_linear(weight)(x.flatten(1))])
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)


def test_pages_outside_the_pool_are_refused(triton, device):
    pool = pool_of(device, 16, Layout.NHD, KvDtype.FLOAT32, CacheGroup(2, 1, 16, 16))
    x, view = torch.ones(1, 1, 16, device=device), pool.views[0][0]
    for page in (PAGES, NO_PAGE):
        with pytest.raises(ValueError, match="not in this cache"):
            triton().attention([Span(0, 1, [[page]])], 16).write(pool.layers[0][0], x, x)
        with pytest.raises(ValueError, match="not in this cache"):
            triton().copy_tokens([Copy(Slab(view, [0], 0, 1), Slab(view, [page], 0, 1), x)])


@pytest.mark.parametrize(
    "options",
    [
        ["sm_90"],
        pytest.param(["sm_90", "--all"], marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
        pytest.param(["gfx942", "--all"], marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
    ],
    ids=" ".join,
)
def test_they_compile_ahead_of_time(options, tmp_path):
    environ = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile", *options]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    kernels = {line.split()[0] for line in done.stdout.splitlines()}
    assert kernels == {"write_rows", "attend", "merge", "copy_tokens", "rms_norm", "rotate", "gate"}


def test_threads_may_launch_at_once(triton, device):
    """As a rank's engine and its mover do."""
    kernels, x = triton(), torch.randn(8, 64, device=device)
    weight = torch.ones(64, device=device)
    expected = kernels.rms_norm(x, weight, 1e-6)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: kernels.rms_norm(x, weight, 1e-6), range(24)):
            assert torch.equal(found, expected)
