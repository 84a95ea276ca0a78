"""Cases in which other servers' KV handoffs have given wrong answers, on Mooncake and NIXL."""

import json
import signal

import pytest

from pdmesh.errors import RefusedError
from tests.support import pairs, tiny
from tests.support.needs import need_transport, quick
from tests.support.processes import Cluster, events, eventually

LIBRARIES = ["mooncake_tcp", "nixl"]
DECODE_PAGE_SIZE = 128


@pytest.fixture(scope="module", params=quick(LIBRARIES, "nixl"))
def running(request, model):
    """KV is staged from pages of 32 to pages of 128 in another layout, and decode speculates."""
    need_transport(request.param)
    with Cluster(model) as mesh:
        mesh.transport = request.param
        prefill = {"page_size": 32, "chunked_prefill_size": 256, "max_running_requests": 2}
        decode = {
            "page_size": DECODE_PAGE_SIZE,
            "kv_layout": "hnd",
            "speculative_algorithm": "ngram",
        }
        pairs.start_workers(mesh, {0: prefill}, {0: decode}, transport=request.param)
        yield mesh


@pytest.fixture
def mesh(running):
    running.post("/flush_cache")
    yield running
    running.await_idle()
    assert running.workers()["decode-0"]["handoffs_failed"] == 0


def test_fifty_prompts_through_two_slots_each_get_their_own_tokens(mesh, reference):
    prompts = [tiny.prompt_of(9, seed) for seed in range(50)]
    assert mesh.tokens_at_once(prompts, 2) == [reference.greedy(prompt, 2) for prompt in prompts]


def test_prompts_at_either_sides_page_boundaries_match_transformers_cold_and_cached(
    mesh, reference
):
    prompts = [tiny.prompt_of(n) for n in (1, 31, 32, 33, 127, 128, 129, 255, 256, 257)]
    for _ in ("cold", "cached"):
        assert mesh.tokens_at_once(prompts, 4) == [reference.greedy(p, 4) for p in prompts]
    assert mesh.workers()["prefill-0"]["prompt_tokens_cached"]


def test_a_prefix_cached_only_on_prefill_does_not_shift_the_staged_chunks(mesh, reference):
    prompt = tiny.prompt_of(512)
    mesh.tokens(prompt[:385], 1)  # An answer of one token leaves nothing on decode.
    assert mesh.workers()["decode-0"]["pages_cached"] == 0
    reply = mesh.request(prompt, 4).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 384
    assert reply["choices"][0]["token_ids"] == reference.greedy(prompt, 4)
    assert "staged" in pairs.terms(mesh, 0, 0)


def test_each_choice_of_a_request_has_its_own_handoff(mesh):
    prompt = tiny.prompt_of(200)
    sampled = {"temperature": 1.5}
    choices = mesh.request(prompt, 12, n=3, seed=7, **sampled).json()["choices"]
    alone = [mesh.tokens(prompt, 12, seed=7 + index, **sampled) for index in range(3)]
    assert [choice["token_ids"] for choice in choices] == alone
    assert len(set(map(tuple, alone))) == 3


def test_prompt_logprobs_cross_the_handoff_cold_and_cached(mesh, reference):
    prompt = tiny.prompt_of(300)
    tokens = prompt + reference.greedy(prompt, 2)
    exact = reference.logits(tokens).log_softmax(1)
    expected = [None] + [float(exact[at, token]) for at, token in enumerate(tokens[1:])]
    for _ in ("cold", "cached"):
        (choice,) = mesh.request(prompt, 2, echo=True, logprobs=1).json()["choices"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


def test_a_grammar_holds_across_the_handoff_and_rejected_draft_tokens(mesh):
    items = {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 20, "maxItems": 20}
    form = {"type": "json_schema", "json_schema": {"name": "animals", "schema": items}}
    before = mesh.workers()["decode-0"]
    for seed in range(6):
        options = {"response_format": form, "temperature": 2, "seed": seed, "ignore_eos": False}
        *chunks, _ = events(mesh.request(tiny.prompt_of(40), 400, stream=True, **options))
        answer = json.loads("".join(chunk["choices"][0]["text"] for chunk in chunks))
        assert len(answer) == 20
        assert set(answer) <= {"fox", "dog"}
    after = mesh.workers()["decode-0"]
    checked = after["guesses_checked"] - before["guesses_checked"]
    accepted = after["guesses_accepted"] - before["guesses_accepted"]
    assert 0 < accepted < checked


@pytest.mark.slow
def test_another_dtype_is_converted_and_other_weights_are_refused(mesh, reference, tmp_path):
    narrow = mesh.worker("decode-half", kv_cache_dtype="float16", transport=mesh.transport)
    other = mesh.worker(
        "decode-odd", model=tiny.save_model(tmp_path, seed=1), transport=mesh.transport
    )
    assert other.wait() == RefusedError.exit_code
    mesh.await_paired("decode-half", "prefill-0")
    assert 0 < max(pairs.logprob_errors(mesh, reference, 0, "half", [tiny.prompt_of(99)], 8)) < 0.05
    narrow.send(signal.SIGTERM)
    eventually(lambda: "decode-half" not in mesh.workers())


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("transport", LIBRARIES)
def test_replicated_heads_and_conv_state_cross_between_one_rank_and_four(checkpoint, transport):
    need_transport(transport)
    folder = checkpoint("qwen3_5")
    shapes = {1: {}, 4: {"tensor_parallel_size": 4}}
    config = json.loads((folder / "config.json").read_text())
    assert config.get("text_config", config)["num_key_value_heads"] == 2
    with Cluster(folder) as mesh:
        pairs.start_workers(mesh, shapes, shapes, transport=transport, staging_buffer_mb=8)
        for pair in ((1, 4), (4, 1)):
            errors = pairs.logprob_errors(
                mesh, tiny.Reference(folder), *pair, [tiny.prompt_of(70)], 8
            )
            assert max(errors) < 1e-3
        mesh.await_idle()
