"""The Triton kernels that multiply by quantised weights and by experts, against the reference."""

import pytest
import torch

from pdmesh.errors import StartupError
from pdmesh.kernels.experts import GatedMlp, Routing
from pdmesh.kernels.matrix import Quantised
from pdmesh.kernels.quantise import to_int4, to_int8
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.views import FP8
from tests.support.needs import quick

NUM_EXPERTS = 24
BIAS = torch.linspace(-0.3, 0.3, NUM_EXPERTS)
ROUTINGS = {
    "softmax": {"top_k": 3},
    "every expert": {"top_k": NUM_EXPERTS, "normalise": False, "scale": 0.22},
    "sigmoid": {"top_k": 4, "bias": BIAS},
    "groups": {"top_k": 5, "num_groups": 3, "top_groups": 2, "scale": 2.5, "bias": BIAS},
    "groups of one": {"top_k": 2, "num_groups": NUM_EXPERTS, "top_groups": 3, "bias": BIAS},
}


def fp8(rows, inputs, group):
    codes = (torch.randn(rows, inputs) * 100).clamp(-448, 448).to(FP8).view(torch.uint8)
    scales = torch.rand(rows, -(-inputs // group)) / 100 / inputs**0.5
    return Quantised(8, group, codes, scales, torch.ones(rows))


def nvfp4(rows, inputs):
    codes = torch.randint(16, (rows, inputs), dtype=torch.uint8)
    scales = (torch.rand(rows, -(-inputs // 16)) * 448).to(FP8)
    return Quantised(4, 16, codes, scales, torch.rand(rows) / 500 / inputs**0.5)


def floats(rows, inputs):
    return (torch.randn(rows, inputs) / inputs**0.5).bfloat16().float()


MATRICES = {
    "fp8 blocks": lambda *shape: fp8(*shape, group=128),
    "fp8 blocks of 24": lambda *shape: fp8(*shape, group=24),
    "fp8 rows": lambda rows, inputs: fp8(rows, inputs, group=inputs),
    "nvfp4": nvfp4,
    "int8": lambda *shape: to_int8(floats(*shape)),
    "int4": lambda *shape: to_int4(floats(*shape)),
    "floats": floats,
}


def assert_close(found, expected):
    tolerance = 1e-4 if found.dtype is torch.float32 else 6 * torch.finfo(found.dtype).eps
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=tolerance)


@pytest.fixture
def reference(device):
    return TorchKernels(device, torch.float32)


@pytest.mark.parametrize("form", MATRICES)
def test_a_linear_layer_matches_torch_in_each_format_and_tile(
    triton, reference, device, half, form
):
    """The shapes leave every tile ragged, and an odd number of 4-bit codes in a row."""
    inputs = 301
    gate, up = (MATRICES[form](37, inputs) for _ in range(2))
    bias = torch.randn(74).bfloat16()
    for dtype, num_rows in [(torch.float32, 3), (half, 0), (half, 17), (half, 130)]:
        x = torch.randn(num_rows, 1, inputs).to(device, dtype)
        residual = torch.randn(num_rows, 1, 37).to(device, dtype)
        kernels = triton(dtype)
        expected = reference.linear(up)(x.float(), residual.float())
        assert_close(kernels.linear(up)(x, residual), expected)
        expected = reference.gated_linear(gate, up, bias)(x.float())
        assert_close(kernels.gated_linear(gate, up, bias)(x), expected)


def test_every_fp8_and_fp4_code_has_its_exact_value(triton, device):
    e4m3 = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F]], dtype=torch.uint8)
    e2m1 = torch.arange(16, dtype=torch.uint8)[None]
    for weight in (
        Quantised(8, 256, e4m3, torch.ones(1, 1), torch.ones(1)),
        Quantised(4, 16, e2m1, torch.ones(1, 1).to(FP8), torch.ones(1)),
    ):
        found = triton().linear(weight)(torch.eye(weight.shape[1], device=device))
        assert torch.equal(found.cpu().T, weight.dequantise())


def routing_on(device, name):
    options = ROUTINGS[name]
    return Routing(**options | ({"bias": BIAS.to(device)} if "bias" in options else {}))


@pytest.mark.parametrize("name", ROUTINGS)
def test_the_router_chooses_as_torchs_does_in_float32_whatever_the_compute_type(
    triton, reference, device, half, name
):
    weight = torch.randn(NUM_EXPERTS, 40) / 6
    x = torch.randn(7, 40).to(device, half)
    expected_ids, expected_weights = reference.router(weight, routing_on(device, name))(x.float())
    ids, weights = triton(half).router(weight, routing_on(device, name))(x)
    assert torch.equal(ids, expected_ids)
    assert_close(weights, expected_weights)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter uses numpy.
@pytest.mark.parametrize("name", ROUTINGS)
def test_a_row_of_nan_is_routed_to_experts_that_exist_and_stays_nan(triton, device, name):
    router = triton().router(torch.randn(NUM_EXPERTS, 40), routing_on(device, name))
    ids, weights = router(torch.full((1, 40), torch.nan, device=device))
    assert len(set(ids[0].tolist()) & set(range(NUM_EXPERTS))) == ids.shape[1]
    assert weights.isnan().all()


def experts_of(kernels, matrices, hidden, num_experts):
    by_id = {
        id_: GatedMlp(kernels.gated_linear(gate, up), kernels.linear(down))
        for id_, (gate, up, down) in matrices.items()
    }
    return kernels.experts(by_id, hidden, num_experts)


@pytest.mark.parametrize("own_ids", [range(5), range(2, 4), range(0)], ids=str)
@pytest.mark.parametrize("form", quick(MATRICES, "floats", "nvfp4"))
def test_experts_match_torchs_in_each_format_however_the_rows_fall(
    triton, reference, device, half, form, own_ids
):
    make = MATRICES[form]
    matrices = {id_: (make(24, 48), make(24, 48), make(48, 24)) for id_ in own_ids}
    experts = experts_of(triton(half), matrices, 48, 5)
    expected_experts = experts_of(reference, matrices, 48, 5)
    # Expert 2 gets every row, which takes several tiles, and expert 3 gets none.
    preference = torch.tensor([0, 0, 1, -1, 0])
    for num_rows in (1, 35):
        x = torch.randn(num_rows, 48).to(device, half)
        weights, ids = (torch.rand(num_rows, 5) + preference).to(device, half).topk(2)
        expected = expected_experts(x.float(), ids, weights.float())
        assert_close(experts(x, ids, weights), expected)
        assert expected.any() == bool(own_ids)


def test_experts_take_a_long_prompt_in_slices_and_sort_it_in_several_passes(
    triton, reference, device, monkeypatch
):
    monkeypatch.setattr("pdmesh.kernels.gpu.experts.MAX_CHOICES", 48)
    monkeypatch.setattr("pdmesh.kernels.gpu.experts.SORTED_AT_ONCE", 16)
    matrices = {id_: (floats(8, 16), floats(8, 16), floats(16, 8)) for id_ in (1, 2)}
    x = torch.randn(30, 16, device=device)
    weights, ids = torch.rand(30, 4, device=device).topk(2)
    expected = experts_of(reference, matrices, 16, 4)(x, ids, weights)
    assert_close(experts_of(triton(), matrices, 16, 4)(x, ids, weights), expected)


def test_experts_that_are_quantised_differently_are_refused_with_the_way_out(triton):
    matrices = {id_: [make(16, 16)] * 3 for id_, make in enumerate([floats, nvfp4])}
    with pytest.raises(StartupError, match=r"not quantised alike.*--attention-backend"):
        experts_of(triton(), matrices, 16, 2)
