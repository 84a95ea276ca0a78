"""vLLM workers join a mesh whose other workers still run the released pdmesh."""

import pytest

from tests.compat.versions import RELEASED
from tests.support import pairs, tiny
from tests.support.needs import need
from tests.support.processes import Cluster
from tests.vllm.support import counters, start_workers, vllm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mesh(model):
    need(RELEASED.python.exists(), "the unpacked release; run `make test-vllm`")
    released = {"program": RELEASED.program, "attention_backend": RELEASED.attention_backend}
    workers = {"vllm": vllm(), "released": released}
    with Cluster(model) as cluster:
        start_workers(cluster, workers, workers, transport="nixl")
        yield cluster


@pytest.mark.parametrize(("prefill", "decode"), [("released", "vllm"), ("vllm", "released")])
def test_kv_crosses_between_vllm_and_a_released_worker(mesh, reference, prefill, decode):
    prompts = [tiny.prompt_of(length, seed=length) for length in (23, 64, 150)]
    pairs.check_pair(mesh, reference, prefill, decode, prompts, 12)
    assert counters(mesh, f"decode-{decode}", "prompt_tokens_computed") == [0]
