"""The native router and experts, against those in torch."""

from dataclasses import replace

import pytest
import torch

from pdmesh.kernels.experts import GatedMlp, Routing
from pdmesh.kernels.reference.experts import TorchExperts
from pdmesh.kernels.reference.kernels import TorchKernels

TORCH_KERNELS = TorchKernels(torch.device("cpu"), torch.float32)
NUM_EXPERTS = 24
HIDDEN = 40
BIAS = torch.linspace(-0.3, 0.3, NUM_EXPERTS)
ROUTINGS = {
    "softmax": Routing(top_k=3),
    "every expert": Routing(top_k=NUM_EXPERTS, normalise=False, scale=0.22),
    "sigmoid": Routing(top_k=4, bias=BIAS),
    "groups": Routing(top_k=5, num_groups=4, top_groups=2, scale=2.5, bias=BIAS),
    "groups of one": Routing(top_k=2, num_groups=NUM_EXPERTS, top_groups=3, bias=BIAS),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ROUTINGS)
def test_the_router_chooses_as_torchs_does_and_the_same_in_any_batch_and_build(builds, name):
    weight = torch.randn(NUM_EXPERTS, HIDDEN) / HIDDEN**0.5
    x = torch.randn(50, HIDDEN)
    expected_ids, expected_weights = TORCH_KERNELS.router(weight, ROUTINGS[name])(x)
    _, whole_weights = builds[0].router(weight, ROUTINGS[name])(x)
    torch.testing.assert_close(whole_weights, expected_weights)
    for kernels in builds:
        for rows in (1, 7, 50):
            ids, weights = kernels.router(weight, ROUTINGS[name])(x[-rows:])
            assert torch.equal(ids, expected_ids[-rows:])
            assert torch.equal(weights, whole_weights[-rows:])


@pytest.mark.parametrize("name", ROUTINGS)
def test_the_router_gives_distinct_experts_for_ties_and_for_nan(builds, name):
    x = torch.zeros(2, HIDDEN)
    x[1] = torch.nan
    ids, weights = builds[0].router(torch.randn(NUM_EXPERTS, HIDDEN), ROUTINGS[name])(x)
    for row in ids.tolist():
        assert len(set(row) & set(range(NUM_EXPERTS))) == ROUTINGS[name].top_k
    assert weights[0].isfinite().all()
    assert weights[1].isnan().all()


def test_a_routing_that_would_reach_past_the_experts_is_refused(builds):
    for change in ({"top_k": 13}, {"num_groups": 5}, {"top_groups": 5}):
        with pytest.raises(ValueError, match="24 experts can't have"):
            builds[0].router(torch.ones(NUM_EXPERTS, HIDDEN), replace(ROUTINGS["groups"], **change))


@pytest.mark.parametrize("own_ids", [range(NUM_EXPERTS), range(6, 12), ()], ids=str)
def test_experts_in_one_call_give_the_bits_that_they_give_one_by_one(builds, own_ids):
    weights = torch.randn(NUM_EXPERTS, 3, 24, HIDDEN).bfloat16() / 5
    x = torch.randn(70, HIDDEN)
    shares, expert_ids = torch.rand(70, NUM_EXPERTS).topk(4)
    for kernels in builds:
        by_id = {}
        for id_ in own_ids:
            gate, up, down = weights[id_]
            by_id[id_] = GatedMlp(kernels.gated_linear(gate, up), kernels.linear(down.T))
        expected = TorchExperts(by_id)(x, expert_ids, shares)
        experts = kernels.experts(by_id, HIDDEN, NUM_EXPERTS)
        assert expected.any() == bool(own_ids)
        for rows in (1, 9, 70):
            found = experts(x[-rows:], expert_ids[-rows:], shares[-rows:])
            assert torch.equal(found, expected[-rows:]), kernels.name
