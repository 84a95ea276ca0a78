"""The gated delta net's kernels, against its definition taken one token at a time."""

import itertools

import pytest
import torch
from torch.nn import functional

from pdmesh.kernels.base import DeltaGates
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import NO_PAGE, Segment, StateCheckpoint, TokenSpan, segments
from pdmesh.kv.views import TORCH_DTYPES

CPU = torch.device("cpu")
CHUNKED = TorchKernels(CPU, torch.float32)
LENGTH = 150
CUTS = [0, 1, 2, 2, 70, 149, LENGTH]


def state_cache(heads, width, dtype=KvDtype.FLOAT32):
    """Returns one layer's 8 state slots, full of NaN so that a stray read shows."""
    group = CacheGroup(2, heads, width, 0, kind=GroupKind.STATE, dtype=dtype)
    kv_memory = KvMemory(Geometry(16, Layout.VECTORIZED_5D, dtype, (group,)), [8], CPU)
    kv_memory.regions[0].fill_(255)
    return kv_memory.layers[0][1]


def chained_segments(cuts):
    """Returns a segment between each two cuts. Each ends in a slot of its own, the last in 7."""
    slots = [NO_PAGE, *range(len(cuts) - 2), 7]
    return [
        Segment(start, end - start, source=slots[index], target=slots[index + 1])
        for index, (start, end) in enumerate(itertools.pairwise(cuts))
    ]


@pytest.mark.parametrize("dtype", [KvDtype.FLOAT32, KvDtype.BFLOAT16])
@pytest.mark.parametrize(("width", "taps"), [(32, 4), (21, 2)])
def test_the_convolution_is_right_and_the_same_however_it_is_cut(builds, dtype, width, taps):
    torch.manual_seed(0)
    x = torch.randn(LENGTH, 3, width)
    weight = torch.randn(taps, 3, width)
    rounded = x.to(TORCH_DTYPES[dtype]).float()
    padded = functional.pad(rounded, (0, 0, 0, 0, taps - 1, 0))
    exact = functional.silu(sum(padded[i : i + LENGTH] * weight[i] for i in range(taps)))

    def run(kernels, cuts, inputs=x):
        return kernels.recurrence(chained_segments(cuts)).convolve(
            state_cache(3, (taps - 1) * width, dtype), inputs, weight
        )

    whole = run(builds[0], [0, LENGTH])
    torch.testing.assert_close(whole, exact)
    torch.testing.assert_close(run(CHUNKED, CUTS, rounded), exact)
    assert all(torch.equal(run(kernels, CUTS), whole) for kernels in builds)


@pytest.mark.parametrize("dtype", [KvDtype.FLOAT32, KvDtype.BFLOAT16, KvDtype.FLOAT16])
@pytest.mark.parametrize(("depth", "width"), [(16, 80), (9, 7)])
def test_the_delta_rule_is_right_and_the_same_however_it_is_cut(builds, dtype, depth, width):
    torch.manual_seed(0)
    q, k = functional.normalize(torch.randn(2, LENGTH, 2, depth), dim=3)
    v = torch.randn(LENGTH, 4, width)
    gates = DeltaGates(
        torch.randn(LENGTH, 4) * 9, -torch.tensor([0.001, 0.01, 0.1, 9]), torch.rand(LENGTH, 4)
    )
    state = torch.zeros(4, depth, width).double()
    exact = []
    for row in range(LENGTH):
        key, query = (x[row].repeat_interleave(2, 0)[:, :, None] for x in (k, q))
        state = state * (gates.rates * functional.softplus(gates.steps[row])).exp()[:, None, None]
        state += key * ((v[row] - (key * state).sum(1)) * gates.strengths[row, :, None])[:, None]
        exact.append((query * state).sum(1).float())

    def run(kernels, cuts):
        cache = state_cache(4, depth * width, dtype)
        out = kernels.recurrence(chained_segments(cuts)).delta(cache, (q, k, v), gates)
        return torch.cat([out.flatten(), cache.keys[7].float().flatten()])

    expected = torch.cat([torch.stack(exact).flatten(), state.float().flatten()])
    whole = run(builds[0], [0, LENGTH])
    tolerance = max(2e-5, 4 * torch.finfo(TORCH_DTYPES[dtype]).eps)
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(run(CHUNKED, CUTS), expected, atol=tolerance, rtol=0)
    assert all(torch.equal(run(kernels, CUTS), whole) for kernels in builds)


@pytest.mark.parametrize("dtype", [KvDtype.BFLOAT16, KvDtype.FLOAT16])
def test_a_16_bit_state_is_rounded_as_torch_rounds(builds, dtype):
    torch.manual_seed(0)
    v = (torch.randn(4096) * 2.0 ** torch.randint(-30, 13, [4096])).view(1, 1, -1)
    v[0, 0, :3] = torch.tensor([1 + 2**-8, 1 + 2**-11, -(1 + 3 * 2**-11)])  # These are ties.
    one = torch.ones(1, 1, 1)
    for kernels in builds:
        cache = state_cache(1, 4096, dtype)
        kernels.recurrence(chained_segments([0, 1])).delta(
            cache, (one, one, v), DeltaGates(one[0], -one[0, 0], one[0])
        )
        assert torch.equal(cache.keys[7].flatten(), v.flatten().to(TORCH_DTYPES[dtype]))


def test_a_token_span_is_cut_into_segments_at_the_checkpoints_that_it_reaches():
    span = TokenSpan(
        8, 20, [[5]], restore_slot=1, checkpoints=[StateCheckpoint(12, 2), StateCheckpoint(16, 3)]
    )
    assert segments(span, 100, 0, 4) == [(100, 4, 1, 2), (104, 0, 2, 5)]
    assert segments(span, 100, 0, None) == [(100, 12, 1, NO_PAGE)]


def test_a_state_slot_outside_its_pool_is_refused(builds):
    with pytest.raises(ValueError, match="not in this cache"):
        builds[0].recurrence([Segment(0, 1, 0, 8)]).convolve(
            state_cache(1, 4), torch.ones(1, 1, 4), torch.ones(2, 1, 4)
        )
