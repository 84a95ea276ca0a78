"""vLLM's asynchronous scheduling and its second model runner, which are its defaults on a GPU."""

import pytest

from tests.support import pairs, tiny
from tests.support.processes import Cluster
from tests.vllm.support import (
    ENVIRONMENT,
    ROOT,
    check_answers_pass_a_stalled_mask,
    counters,
    start_workers,
    vllm,
)

pytestmark = pytest.mark.slow

RUNNERS = {
    "first": {"VLLM_USE_V2_MODEL_RUNNER": "0"},
    "second": {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1"},
}
PROMPTS = [tiny.prompt_of(length) for length in (1, 31, 32, 70)]


@pytest.fixture(scope="module", params=RUNNERS)
def mesh(request, model):
    env = ENVIRONMENT | RUNNERS[request.param] | {"PYTHONPATH": f"{ROOT}/tests/vllm/gpu_defaults"}
    small = {"env": env, "max_total_tokens": 256, "max_running_requests": 8, "log_level": "debug"}
    with Cluster(model) as mesh:
        prefills = {"vllm": vllm(chunked_prefill_size=32, **small), "own": {}}
        mesh.processes = start_workers(mesh, prefills, {"vllm": vllm(**small), "own": {}})
        output = mesh.processes["decode-vllm"].output
        assert ("Using V2 Model Runner" in output) == (request.param == "second")
        assert "scheduling with AsyncScheduler" in output
        yield mesh
        mesh.await_idle()


def test_greedy_tokens_equal_transformers(mesh, reference):
    for _ in ("cold", "cached"):
        pairs.check_pair(mesh, reference, "vllm", "vllm", PROMPTS, 6)
    assert counters(mesh, "decode-vllm", "prompt_tokens_computed") == [0]


def test_draws_penalties_and_grammars_equal_the_built_in_engines(mesh):
    sampled = {"temperature": 2, "seed": 3, "frequency_penalty": 1, "grammar": "start: /[a-f]{3}/"}
    sampled["stop_token_ids"] = [tiny.EOS]
    for sampling in (sampled, {"temperature": 2, "seed": 3}):
        expected = pairs.through(mesh, "own", "own", PROMPTS, 8, **sampling)
        assert pairs.through(mesh, "vllm", "vllm", PROMPTS, 8, **sampling) == expected


def test_other_answers_go_on_while_one_waits_for_its_mask(mesh, reference):
    check_answers_pass_a_stalled_mask(mesh, reference)


def test_preempted_requests_keep_their_tokens(mesh, reference):
    prompts = [tiny.prompt_of(60, seed) for seed in range(4)]
    pairs.check_pair(mesh, reference, "vllm", "vllm", prompts, 12)
    assert counters(mesh, "decode-vllm", "requests_retracted") != [0]
