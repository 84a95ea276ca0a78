"""Prefix caches, routing and speculation as a client of the gateway sees them."""

import time

import psutil
import pytest

from tests.support import tiny
from tests.support.processes import Up, events, eventually, run_cli

REPORT_S = 0.3  # This is longer than a worker's cache events take to reach the gateway.


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3_5_moe", True)


@pytest.fixture(scope="module")
def mesh(folder):
    """Two prefill replicas share their experts, and hand off to a TP2 worker that speculates."""
    settings = {
        "workers__tp_size": 2,
        "workers__ep_size": 2,
        "workers__mamba_track_interval": 32,
        "prefill__dp_size": 2,
        "prefill__enable_dp_attention": True,
        "decode__speculative_algorithm": "nextn",
    }
    with Up(folder, **settings) as mesh:
        yield mesh
        mesh.await_idle()


def cached_tokens(mesh, prompt, **options):
    usage = mesh.request(prompt, 3, **options).json()["usage"]
    time.sleep(REPORT_S)
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_speculation_matches_transformers_and_reports_accepted_draft_tokens(mesh, folder):
    prompts = [tiny.prompt_of(length) for length in (1, 33, 300)]
    reference = tiny.Reference(folder)
    assert [mesh.tokens(p, 20) for p in prompts] == [reference.greedy(p, 20) for p in prompts]
    decode = mesh.workers()["decode-0"]
    assert 0 < decode["guesses_accepted"] <= decode["guesses_checked"]
    assert "decode-0 accepted" in run_cli("status", "--url", mesh.url).stdout
    assert [pool["name"] for pool in decode["pools"]] == ["kv", "state"]
    assert "up to 64 requests run at once, limited by --max-running-requests" in mesh.output


def test_a_prompt_is_routed_to_the_replica_that_has_it_cached(mesh):
    prompts = [tiny.prompt_of(100, seed) for seed in range(3)]
    assert [cached_tokens(mesh, prompt) for prompt in prompts * 2] == [0] * 3 + [96] * 3
    *_, usage, _ = events(
        mesh.request(prompts[0], 2, stream=True, stream_options={"include_usage": True})
    )
    assert usage["usage"]["prompt_tokens_details"] == {"cached_tokens": 96}


def test_cache_salt_keeps_tenants_apart_and_a_flush_empties_every_cache(mesh):
    prompt = tiny.prompt_of(70)
    found = [cached_tokens(mesh, prompt, cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert found == [0, 0, 0, 64]
    before = {name: worker["pages_cached"] for name, worker in mesh.workers().items()}
    assert mesh.post("/flush_cache").json() == {"pages_freed": before}
    assert [worker["pages_cached"] for worker in mesh.workers().values()] == [0, 0]
    assert cached_tokens(mesh, prompt, cache_salt="a") == 0
    assert mesh.request(prompt, 1, cache_salt="x" * 257).json()["error"]["param"] == "cache_salt"


def test_a_multimodal_checkpoint_refuses_a_request_with_an_image(mesh):
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    response = mesh.post("/v1/chat/completions", messages=[{"role": "user", "content": content}])
    assert response.status_code == 400
    assert "takes no images" in response.json()["error"]["message"]


def test_a_worker_that_loses_a_rank_is_restarted_whole_and_serves_again(mesh):
    expected = mesh.tokens([5, 6], 8)
    before = mesh.workers()["prefill-0"]
    (rank,) = psutil.Process(before["pid"]).children()
    rank.kill()
    eventually(lambda: not mesh.is_ready())
    eventually(mesh.is_ready)
    assert mesh.workers()["prefill-0"]["incarnation"] != before["incarnation"]
    assert mesh.tokens([5, 6], 8) == expected
