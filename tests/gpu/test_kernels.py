"""Each Triton kernel against the torch reference."""

import itertools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import NO_PAGE, TokenSpan
from pdmesh.kv.views import Copy, Slab

PAGES = 40
SCALES = [[(1.0, 1.0), (0.25, 0.03125)]]
SHAPES = {
    "grouped": (6, CacheGroup(2, 2, 32, 32)),
    "window with sinks": (5, CacheGroup(2, 1, 96, 48, window=21)),
    "latent": (20, CacheGroup(2, 1, 80, 64, kind=GroupKind.LATENT)),
}


def kv_memory_of(device, page_size, layout, dtype, group):
    """Returns a cache that is full of NaN, so that a stray read shows."""
    kv_memory = KvMemory(Geometry(page_size, layout, dtype, (group,)), [PAGES], device, SCALES)
    kv_memory.regions[0].fill_(255)
    return kv_memory


def check_attention(kernels, shape, layout, kv_dtype, tolerance, soft_cap=0.0):
    heads, group = SHAPES[shape]
    device = kernels.device
    dtype = kernels.dtype
    back_ends = [kernels, TorchKernels(device, dtype)]
    kv_memories = [kv_memory_of(device, 16, layout, kv_dtype, group) for _ in back_ends]
    (pool,) = kv_memories[0].geometry.pools
    pages = random.Random(0).sample(range(PAGES), PAGES)
    sinks = torch.randn(heads).to(device, dtype) if group.window else None

    def strided_rows(rows, num_heads, head_dim):
        """Returns random [row, head, dim] whose rows lie apart, as a fused projection's do."""
        return torch.randn(rows, 2, num_heads, head_dim).to(device, dtype)[:, 0]

    two_prefills = [(0, 50), (0, 3)]
    prefill_beside_decode = [(50, 69), (3, 4)]
    two_decodes = [(69, 70), (4, 5)]  # Only this batch splits its keys.
    for batch in [two_prefills, prefill_beside_decode, two_decodes]:
        spans = []
        for index, (start, end) in enumerate(batch):
            expired = pool.first_live_token(start) // 16
            spans.append(TokenSpan(start, end, [[NO_PAGE] * expired + pages[index::2][expired:]]))
        rows = sum(span.rows for span in spans)
        q = strided_rows(rows, heads, group.key_dim)
        k = strided_rows(rows, group.num_heads, group.key_dim)
        v = strided_rows(rows, group.num_heads, group.value_dim)
        found = []
        for back_end, kv_memory in zip(back_ends, kv_memories, strict=True):
            cache = kv_memory.layers[0][1]
            attention = back_end.attention(spans, 16)
            attention.write(cache, k, None if shape == "latent" else v)
            found.append(attention.attend(cache, q, 0.2, sinks, soft_cap))
        torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)
        assert torch.equal(*(kv_memory.regions[0] for kv_memory in kv_memories))


@pytest.mark.parametrize("layout", list(Layout))
@pytest.mark.parametrize("shape", SHAPES)
def test_triton_attention_matches_torch_in_each_layout(triton, shape, layout):
    check_attention(triton(), shape, layout, KvDtype.FLOAT32, 1e-4)


def test_triton_attention_caps_its_scores_as_torch_does(triton):
    check_attention(triton(), "window with sinks", Layout.NHD, KvDtype.FLOAT32, 1e-4, soft_cap=1.5)


@pytest.mark.parametrize("kv_dtype", [KvDtype.BFLOAT16, KvDtype.FLOAT16, KvDtype.FP8_E4M3])
@pytest.mark.slow
def test_triton_attention_matches_torch_over_each_narrow_kv_dtype(triton, half, kv_dtype):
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
    group = CacheGroup(2, 3, 48, 16)
    results = []
    source = kv_memory_of(device, 16, layouts[0], dtypes[0], group)
    for view in source.views[0]:
        view.copy_(torch.randn(view.shape))
    for kernels in triton(), TorchKernels(device, torch.float32):
        target = kv_memory_of(device, 32, layouts[1], dtypes[1], group)
        items = zip(source.views[0], target.views[0], source.scales[0], strict=True)
        kernels.copy_tokens(
            [
                Copy(
                    Slab(source_view.narrow(4, 1, 2), [9, 2, 5, 30, 7], 5, 70),
                    Slab(target_view.narrow(4, 0, 2), [4, 1, 8], 21, 70),
                    scales,
                )
                for source_view, target_view, scales in items
            ]
        )
        results.append(target.regions[0])
    assert torch.equal(*results)
    assert (results[0] != 255).any()


def test_staging_copies_a_recurrent_state(triton, device):
    group = CacheGroup(2, 2, 5000, 0, kind=GroupKind.STATE, dtype=KvDtype.FLOAT32)
    kv_memory = kv_memory_of(device, 16, Layout.NHD, KvDtype.FLOAT32, group)
    (view,) = kv_memory.views[0]
    view[3] = torch.randn(view[3].shape)
    triton().copy_tokens(
        [Copy(Slab(view, [3], 0, 1), Slab(view, [7], 0, 1), kv_memory.scales[0][0])]
    )
    assert torch.equal(view[7], view[3])
    assert view[[6, 8]].isnan().all()


@pytest.mark.parametrize("is_narrow", [False, True])
def test_triton_norm_rotation_and_gate_match_torch(triton, device, half, is_narrow):
    dtype, tolerance = (half, 0.05) if is_narrow else (torch.float32, 1e-4)
    x, norm, cos_sin = (torch.randn(s).to(device, dtype) for s in [(5, 4, 100), (100,), (5, 24)])
    weight = torch.randn(2200, 400) / 40
    found = []
    for kernels in triton(dtype), TorchKernels(device, dtype):
        out = kernels.rms_norm(x, norm, 1e-5)
        kernels.rotate(out[:, 1:], cos_sin)
        rows = x.flatten(1)
        found.append(
            [
                out,
                kernels.rms_norm(x[:, 1:, :24], cos_sin[0], 1e-5),
                kernels.gated_linear(*weight.chunk(2))(rows),
                kernels.sigmoid_gate(rows[:, :100], x[:, 3]),
                kernels.sigmoid_gate(rows, rows[:, :1]),
                kernels.head_linear(weight[:28, :50].view(4, 7, 50))(x[..., :50]),
            ]
        )
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter uses numpy.
def test_writing_to_an_fp8_cache_rounds_every_float16_as_torch_does(triton, device):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).float()
    x = every.where(~every.isnan(), torch.nan).view(16, 1, 4096).to(device)
    group = CacheGroup(2, 1, 4096, 16)
    found = []
    for kernels in triton(), TorchKernels(device, torch.float32):
        kv_memory = kv_memory_of(device, 16, Layout.NHD, KvDtype.FP8_E4M3, group)
        kernels.attention([TokenSpan(0, 16, [[3]])], 16).write(kv_memory.layers[0][1], x, None)
        found.append(kv_memory.layers[0][1].keys[3].float())
    torch.testing.assert_close(*found, atol=0, rtol=0, equal_nan=True)


def test_triton_kernels_refuse_pages_outside_the_pool(triton, device):
    kv_memory = kv_memory_of(device, 16, Layout.NHD, KvDtype.FLOAT32, CacheGroup(2, 1, 16, 16))
    x = torch.ones(1, 1, 16, device=device)
    view = kv_memory.views[0][0]
    for page in (PAGES, NO_PAGE):
        with pytest.raises(ValueError, match="not in this cache"):
            triton().attention([TokenSpan(0, 1, [[page]])], 16).write(kv_memory.layers[0][0], x, x)
        with pytest.raises(ValueError, match="not in this cache"):
            triton().copy_tokens([Copy(Slab(view, [0], 0, 1), Slab(view, [page], 0, 1), x)])


@pytest.mark.parametrize(
    "options",
    [
        ["sm_90"],
        pytest.param(["sm_90", "--all"], marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
        pytest.param(["gfx942", "--all"], marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
    ],
    ids=" ".join,
)
def test_triton_kernels_compile_ahead_of_time(options, tmp_path):
    environ = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile", *options]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    kernels = {line.split()[0] for line in done.stdout.splitlines()}
    assert kernels == {
        *("write_rows", "attend", "merge", "copy_tokens", "rms_norm", "rotate"),
        *("silu_gate", "sigmoid_gate", "convolve", "delta_rule"),
        *("multiply", "choose_experts", "sort_choices", "add_results"),
    }


def test_several_threads_may_launch_triton_kernels_at_once(triton, device):
    """A rank's model steps and its transfer agent launch kernels from different threads."""
    kernels = triton()
    x = torch.randn(8, 64, device=device)
    weight = torch.ones(64, device=device)
    expected = kernels.rms_norm(x, weight, 1e-6)
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda _: kernels.rms_norm(x, weight, 1e-6), range(24)):
            assert torch.equal(found, expected)
