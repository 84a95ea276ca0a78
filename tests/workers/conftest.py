import functools

import pytest
from safetensors.torch import load_file, save_file

from pdmesh.engine.scheduler.costs import StepCosts
from pdmesh.kernels.cpu.precision import instruction_sets
from tests.support import tiny
from tests.support.in_process import Pair
from tests.support.needs import need
from tests.support.processes import Cluster


@pytest.fixture(scope="package")
def pair():
    """Makes a Pair from a model's folder and each side's settings."""
    need(instruction_sets(), "the native kernels")  # These tests compare logprobs to the bit.
    with Cluster(None) as cluster:
        cluster.bootstrap()
        yield functools.partial(Pair, cluster.address)


@pytest.fixture(autouse=True)
def draft_tokens_are_free(monkeypatch):
    """Otherwise how many tokens are drafted would depend on this machine's timing."""
    monkeypatch.setattr(StepCosts, "break_even", lambda *_: 0.0)


@pytest.fixture(scope="package")
def predictable(checkpoint, tmp_path_factory):
    """Models in which a token nearly decides the next, by their kind of cache."""
    dense = tiny.save_model(tmp_path_factory.mktemp("dense"))
    tensors = {name: x.clone() for name, x in load_file(dense / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"] *= 128
    save_file(tensors, dense / "model.safetensors")
    names = {"window": "mimo", "hybrid": "qwen3_5", "latent": "deepseek"}
    return {"dense": dense} | {kind: checkpoint(name, True) for kind, name in names.items()}
