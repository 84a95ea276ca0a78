"""Real weights in float32: the default model in every direction, and one that pdmesh can't run."""

import pytest

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL
from tests.support import pairs, tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.processes import Up
from tests.support.published import GRANITE
from tests.support.tool_loop import run_tool_loop
from tests.vllm.support import (
    ENGINE,
    ENVIRONMENT,
    FOREIGN_MODEL,
    ROOT,
    counters,
    faulty_vllm,
    start_workers,
)

pytestmark = pytest.mark.slow

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 127, 128, 129, 255, 256, 257]
PAIRS = [("vllm", "own"), ("own", "vllm"), ("vllm", "vllm")]
COUNT = 12


def prose_prompts(reference):
    tokens = reference.tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split())[:4000])
    return [tokens[index:][:length] for index, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def reference():
    return tiny.Reference(locate(DEFAULT_MODEL, weights=True))


@pytest.fixture(scope="module", params=["nixl", "mooncake_tcp"])
def mesh(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with FaultyMesh(DEFAULT_MODEL, folder, request.param) as mesh:
        prefills = {"vllm": faulty_vllm(folder, 32), "own": {}}
        decodes = {"vllm": faulty_vllm(folder, 128), "own": mesh.worker_options}
        common = {"transport": request.param, "dtype": "float32", "max_total_tokens": 8192}
        start_workers(mesh, prefills, decodes, **common)
        yield mesh


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_sixteen_answers_at_once_equal_transformers_cold_and_cached(mesh, reference, pair):
    mesh.post("/flush_cache")
    prefill, decode = f"prefill-{pair[0]}", f"decode-{pair[1]}"
    (cached,) = counters(mesh, prefill, "prompt_tokens_cached")
    for _ in ("cold", "cached"):
        pairs.check_pair(mesh, reference, *pair, prose_prompts(reference), COUNT)
    mesh.await_idle()
    assert counters(mesh, prefill, "prompt_tokens_cached")[0] > cached + sum(LENGTHS) / 2
    assert counters(mesh, decode, "prompt_tokens_computed", "handoffs_failed") == [0, 0]


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_spoiled_bytes_fail_that_comparison(mesh, reference, pair):
    mesh.post("/flush_cache")
    with mesh.fault("spoil"), pytest.raises(AssertionError):
        pairs.check_pair(mesh, reference, *pair, prose_prompts(reference)[-1:], COUNT)


def test_up_serves_an_architecture_that_pdmesh_has_no_family_for():
    reference = tiny.Reference(locate(FOREIGN_MODEL, weights=True))
    prompts = prose_prompts(reference)
    settings = {f"workers__{name}": value for name, value in ENGINE.items()}
    settings |= {"workers__max_total_tokens": 4096, "prefill__page_size": 32}
    with Up(FOREIGN_MODEL, env=ENVIRONMENT, **settings) as mesh:
        assert mesh.tokens_at_once(prompts, COUNT) == [reference.greedy(p, COUNT) for p in prompts]
        text = mesh.request("The capital of France is", 3).json()["choices"][0]["text"]
        prompt = reference.tokenizer.encode("The capital of France is")
        assert text == reference.tokenizer.decode(reference.greedy(prompt, 3))
        assert counters(mesh, "decode-0", "prompt_tokens_computed", "page_size") == [0, 128]


def test_granite_finishes_a_tool_loop_in_its_own_format():
    settings = {f"workers__{name}": value for name, value in ENGINE.items()}
    settings |= {"workers__max_total_tokens": 4096, "workers__context_length": 2048}
    settings |= {"gateway__local_prefill": "fallback"}
    with Up(GRANITE, "--prefill=0", env=ENVIRONMENT, **settings) as mesh:
        assert "tool calls are read as granite" in mesh.output
        calls, answer = run_tool_loop(mesh, "What's the weather in Paris?")
    assert calls == [("get_weather", {"city": "Paris"})]
    assert "sunny" in answer
