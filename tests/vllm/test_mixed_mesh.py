"""A mesh with both engines in both roles: every pair gives the same answers."""

import itertools
import json
import time

import grpc
import psutil
import pytest

from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub
from tests.support import pairs, tiny
from tests.support.collector import Collector
from tests.support.costly_grammars import ref_chain_schema
from tests.support.fault_mesh import FaultyMesh
from tests.support.processes import events, eventually, has_ended, run_cli, streamed_ids
from tests.vllm.support import (
    check_answers_pass_a_stalled_mask,
    counters,
    faulty_vllm,
    start_workers,
)

WITH_VLLM = [("vllm", "vllm"), ("vllm", "own"), ("own", "vllm")]
PROMPT = tiny.prompt_of(150)
SAMPLINGS = {
    "plain": {"temperature": 1.3},
    "filtered": {"temperature": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "penalised": {"presence_penalty": 1, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
    "biased": {"temperature": 1, "logit_bias": {7: 6.0, 9: -100.0}},
    "constrained": {"temperature": 2, "grammar": "start: /[a-f]{200}/"},
}


@pytest.fixture(scope="module")
def collector():
    return Collector()


@pytest.fixture(scope="module")
def running(model, tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("faults")
    with FaultyMesh(model, folder, "nixl") as mesh:
        prefill = faulty_vllm(folder, 32, chunked_prefill_size=128)
        decode = faulty_vllm(folder, 128)
        for settings in (prefill, decode):
            settings["env"]["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        own = mesh.worker_options | {"kv_layout": "hnd"}
        mesh.processes = start_workers(
            mesh, {"vllm": prefill, "own": own}, {"vllm": decode, "own": own}, transport="nixl"
        )
        yield mesh


@pytest.fixture
def mesh(running):
    running.post("/flush_cache")
    yield running
    running.await_idle()
    assert not any(worker["handoffs_failed"] for worker in running.workers().values())


@pytest.mark.parametrize("pair", WITH_VLLM, ids="-".join)
def test_greedy_tokens_equal_transformers_at_block_boundaries_cold_and_cached(
    mesh, reference, pair
):
    lengths = (1, 2, 31, 32, 33, 63, 64, 65, 126, 127, 128, 129, 255, 256, 257, 700)
    prompts = [tiny.prompt_of(length) for length in lengths]
    received = []
    for _ in ("cold", "cached"):
        (before,) = counters(mesh, f"decode-{pair[1]}", "kv_bytes_received")
        pairs.check_pair(mesh, reference, *pair, prompts, 6)
        mesh.await_idle()
        received.append(counters(mesh, f"decode-{pair[1]}", "kv_bytes_received")[0] - before)
    assert 0 < received[1] < received[0]
    assert counters(mesh, f"prefill-{pair[0]}", "prompt_tokens_cached") != [0]
    assert counters(mesh, f"decode-{pair[1]}", "prompt_tokens_computed") == [0]


@pytest.mark.parametrize("pair", WITH_VLLM, ids="-".join)
def test_spoiled_bytes_change_the_answer(mesh, reference, pair):
    with mesh.fault("spoil"):
        (found,) = pairs.ids_through(mesh, *pair, [PROMPT], 8)
    assert found[1:] != reference.greedy(PROMPT, 8)[1:]


def test_a_block_that_ends_with_the_first_token_is_cached_under_that_token(mesh, reference):
    """vLLM holds token 0 in that place while it waits for the handoff."""
    prompt = tiny.prompt_of(127)
    answer = reference.greedy(prompt, 4)
    pairs.check_pair(mesh, reference, "own", "vllm", [prompt], 4)
    for follow_up, num_cached in (([*prompt, 0, 5, 6], 0), (prompt + answer, 128)):
        (before,) = counters(mesh, "decode-vllm", "prompt_tokens_cached")
        pairs.check_pair(mesh, reference, "own", "vllm", [follow_up], 6)
        assert counters(mesh, "decode-vllm", "prompt_tokens_cached") == [before + num_cached]


@pytest.mark.parametrize("name", SAMPLINGS)
def test_sampled_tokens_are_the_same_on_either_engine(mesh, reference, name):
    prompts = [tiny.prompt_of(length) for length in (5, 40, 150, 300)]
    sampling = SAMPLINGS[name] | {"seed": 11}
    expected = pairs.ids_through(mesh, "own", "own", prompts, 20, **sampling)
    assert expected != [reference.greedy(prompt, 20) for prompt in prompts]
    for pair in WITH_VLLM:
        assert pairs.ids_through(mesh, *pair, prompts, 20, **sampling) == expected, pair


@pytest.mark.parametrize("pair", WITH_VLLM, ids="-".join)
def test_min_tokens_holds_on_either_engine(mesh, reference, pair):
    """The first answer would end at once. The second has a grammar that ends before its minimum."""
    stop, *_ = reference.greedy(PROMPT, 1)
    ending = {"stop_token_ids": [stop, tiny.EOS], "withheld_token_ids": [stop, tiny.EOS]}
    (greedy,) = pairs.ids_through(mesh, *pair, [PROMPT], 4, min_tokens=4, **ending)
    assert len(greedy) == 4
    assert [greedy] == pairs.ids_through(mesh, "own", "own", [PROMPT], 4, min_tokens=4, **ending)
    ending["logit_bias"] = {stop: 100}
    (eager,) = pairs.ids_through(mesh, *pair, [PROMPT], 9, min_tokens=4, **ending)
    assert eager == [*greedy, stop]
    grammar = 'start: %lark {\nstart: "x" "y"?\n}'
    (short,) = pairs.ids_through(mesh, *pair, [PROMPT], 9, min_tokens=4, grammar=grammar, **ending)
    assert short == [*reference.tokenizer.encode("xy"), tiny.EOS]


def test_a_grammar_that_fails_in_a_step_ends_only_its_own_request(mesh, reference):
    """With no stop token, the answer runs past the grammar's end."""
    with pytest.raises(grpc.RpcError, match="grammar: parser stopped"):
        pairs.through(mesh, "vllm", "vllm", [PROMPT], 12, grammar="start: /[a-f]{3}/")
    pairs.check_pair(mesh, reference, "vllm", "vllm", [PROMPT], 4)


def test_a_grammar_that_crashes_llguidance_is_refused_and_vllm_goes_on(mesh, reference):
    grammar = f"start: %json {json.dumps(ref_chain_schema(6000))}"
    with pytest.raises(grpc.RpcError, match="grammar: it nests too deeply"):
        pairs.through(mesh, "vllm", "vllm", [PROMPT], 4, grammar=grammar)
    pairs.check_pair(mesh, reference, "vllm", "vllm", [PROMPT], 4)


def test_other_answers_go_on_while_one_waits_for_its_mask(mesh, reference):
    check_answers_pass_a_stalled_mask(mesh, reference)


def test_logprobs_of_the_prompt_and_the_answer_are_those_before_sampling(mesh, reference):
    sampling = {"logprobs": 3, "score_prompt": True, "temperature": 1.5, "seed": 3}
    for _ in ("cold", "cached"):
        (answer,) = pairs.through(mesh, "vllm", "vllm", [PROMPT], 5, **sampling)
        tokens = [*answer[0].prompt, *answer]
        exact = reference.logits(PROMPT + [token.id for token in answer]).log_softmax(1)
        assert len(tokens) == len(exact) - 1
        for token, row in zip(tokens, exact, strict=False):
            assert token.logprob == pytest.approx(float(row[token.id]), abs=2e-3)
            assert [top.id for top in token.top] == row.topk(3).indices.tolist()


def test_the_gateway_routes_to_the_vllm_workers_that_have_the_prefix(mesh, reference):
    prompt = tiny.prompt_of(1000)
    pairs.check_pair(mesh, reference, "vllm", "vllm", [prompt], 2)
    time.sleep(0.5)  # Cache events are batched.
    before = mesh.workers()
    for seed in range(4):
        follow_up = prompt + tiny.prompt_of(9, seed)
        assert mesh.tokens(follow_up, 3) == reference.greedy(follow_up, 3)
    for name, worker in mesh.workers().items():
        num_cached = worker["prompt_tokens_cached"] - before[name]["prompt_tokens_cached"]
        assert num_cached == {"prefill-vllm": 4 * 992, "decode-vllm": 4 * 896}.get(name, 0), name
    assert counters(mesh, "prefill-vllm", "pages_cached") == [31]
    freed = mesh.post("/flush_cache").json()["pages_freed"]
    assert (freed["prefill-vllm"], freed["decode-vllm"]) == (31, 7)


def test_a_handoff_between_vllm_workers_has_the_usual_spans(mesh, collector):
    pairs.ids_through(mesh, "vllm", "vllm", [tiny.prompt_of(333)], 3)

    def names():
        ends = [span for span in collector.spans if span.attributes.get("pdmesh.end_token") == 333]
        found = {span.name for span in collector.spans if ends and span.trace == ends[0].trace}
        return found >= {"prefill.chunk", "kv.prepare", "kv.transfer", "decode.tokens"}

    eventually(names, "the handoff's spans", timeout_s=20)


def test_the_mesh_and_status_name_each_workers_engine(mesh):
    workers = mesh.workers()
    assert workers["decode-own"]["engine"] == "pdmesh"
    shown = [workers["decode-vllm"][key] for key in ("engine", "page_size", "missing_features")]
    assert shown == ["vllm", 128, []]
    assert workers["decode-vllm"]["pages_total"] == 4096 // 128
    assert "vllm" in run_cli("status", "--url", mesh.url).stdout.partition("decode-vllm")[2]


def test_vllm_workers_switch_roles_in_their_own_processes_and_give_the_same_tokens(mesh, reference):
    def switch_both(roles):
        for name, role in zip(["prefill-vllm", "decode-vllm"], roles, strict=True):
            assert mesh.post("/switch", worker=name, role=role).json()["switched"]

    pids = {name: worker["pid"] for name, worker in mesh.workers().items()}
    switch_both(["decode", "prefill"])
    try:
        mesh.await_paired("prefill-vllm", "decode-vllm", "prefill-own")
        workers = mesh.workers()
        request = DecodeGenerateRequest(
            token_ids=PROMPT,
            max_tokens=12,
            prefills=[{"incarnation": workers["decode-vllm"]["incarnation"]}],
        )
        with grpc.insecure_channel(workers["prefill-vllm"]["address"]) as channel:
            found = [reply.token.id for reply in DecodeStub(channel).Generate(request)]
        assert found == reference.greedy(PROMPT, 12)
        assert {name: worker["pid"] for name, worker in workers.items()} == pids
        eventually(lambda: counters(mesh, "prefill-vllm", "busy_s") != [0])
    finally:
        switch_both(["prefill", "decode"])
        pairs.await_pairs(mesh, ["vllm", "own"], ["vllm", "own"])


def test_a_stream_goes_on_with_the_other_engine_when_its_vllm_worker_is_killed(mesh, reference):
    prompt = tiny.prompt_of(600)
    sampled = {"temperature": 1, "seed": 5, "frequency_penalty": 0.5}
    (expected,) = pairs.ids_through(mesh, "own", "vllm", [prompt], 80, **sampled)
    time.sleep(0.5)  # The gateway now knows that vLLM has the prefix.
    worker = psutil.Process(mesh.processes["decode-vllm"].popen.pid)
    children = worker.children(recursive=True)
    with mesh.fault("slow"):
        stream = events(mesh.request(prompt, 80, stream=True, **sampled))
        begun = list(itertools.islice(stream, 5))
        assert counters(mesh, "decode-vllm", "requests_active") == [1]
        worker.kill()
    assert streamed_ids([*begun, *stream]) == expected
    eventually(lambda: all(map(has_ended, children)), "vLLM to end with its worker", timeout_s=20)
