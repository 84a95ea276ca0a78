"""The Triton kernels of a gated delta net, against the reference."""

import pytest
import torch

from pdmesh.kernels.base import DeltaGates
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import NO_PAGE, Segment
from pdmesh.kv.views import dtype_name

SLOTS = 10
HEADS = 2
KEY_DIM = 12
VALUE_DIM = 20
TAPS = 4
BATCHES = {
    "decode": [Segment(0, 1, 3, 3), Segment(1, 1, 0, 0), Segment(2, 1, NO_PAGE, 7)],
    "checkpoint after a decoded token": [Segment(0, 1, 3, 8), Segment(1, 0, 8, 3)],
    "prompts with checkpoints": [
        Segment(0, 2, 5, 1),
        Segment(2, 33, 1, 2),
        Segment(35, 1, 2, 4),
        Segment(36, 2, 6, 6),
    ],
    "draft tokens, whose state isn't kept": [Segment(0, 4, 3, NO_PAGE), Segment(4, 2, NO_PAGE, 1)],
    "only the accepted rows": [Segment(1, 2, 3, 3), Segment(5, 1, 9, 9)],
}


def random_states(device, dtype, width):
    group = CacheGroup(2, HEADS, width, 0, kind=GroupKind.STATE, dtype=KvDtype(dtype_name(dtype)))
    memory = KvMemory(Geometry(16, Layout.NHD, KvDtype.FLOAT32, (group,)), [SLOTS], device)
    (view,) = memory.views[0]
    view.copy_(torch.randn(view.shape, generator=torch.Generator().manual_seed(width)))
    return memory


@pytest.mark.parametrize("is_narrow", [False, True], ids=["float32", "half"])
@pytest.mark.parametrize("batch", BATCHES)
def test_outputs_and_stored_states_match_torchs(triton, device, half, batch, is_narrow):
    dtype = half if is_narrow else torch.float32
    segments = BATCHES[batch]
    rows = segments[-1].first_row + segments[-1].rows
    x = torch.randn(rows, 2, HEADS, VALUE_DIM).to(device, dtype)[:, 0]
    weight = torch.randn(TAPS, HEADS, VALUE_DIM).to(device, dtype) / 2
    q, k = torch.nn.functional.normalize(torch.randn(2, rows, 1, KEY_DIM), dim=3).to(device, dtype)
    steps = torch.randn(rows, HEADS, device=device)
    steps[0, 0] = 100  # Its exponential overflows.
    rates = torch.tensor([-0.01, -0.3], device=device)
    gates = DeltaGates(steps, rates, torch.rand(rows, HEADS, device=device))
    found = []
    for kernels in triton(dtype), TorchKernels(device, dtype):
        conv = random_states(device, dtype, (TAPS - 1) * VALUE_DIM)
        ssm = random_states(device, dtype, KEY_DIM * VALUE_DIM)
        recurrence = kernels.recurrence(segments)
        convolved = recurrence.convolve(conv.layers[0][1], x, weight)
        out = recurrence.delta(ssm.layers[0][1], (q, k, x), gates)
        found.append([convolved, out, conv.views[0][0], ssm.views[0][0]])
    tolerance = 6 * torch.finfo(dtype).eps if is_narrow else 1e-4
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)


def test_a_slot_outside_the_pool_is_refused(triton, device):
    (_, state) = random_states(device, torch.float32, (TAPS - 1) * VALUE_DIM).layers[0]
    x = torch.ones(TAPS, HEADS, VALUE_DIM, device=device)
    outside = [Segment(0, 1, 0, SLOTS)]
    with pytest.raises(ValueError, match="not in this cache"):
        triton().recurrence(outside).convolve(state, x, x)
    with pytest.raises(ValueError, match="not in this cache"):
        triton().refillable_recurrence(4, SLOTS).refill(outside)
