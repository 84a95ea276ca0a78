"""Runs models that transformers builds through real workers."""

import signal

import pytest

from tests.support import architectures, tiny
from tests.support.architectures import PlainReference
from tests.support.pairs import check_pair, logprob_errors, start_workers, terms
from tests.support.processes import Cluster, Up, events, run_cli, streamed_ids

pytestmark = pytest.mark.timeout(600)

TYPES = ["gemma2", "gemma3", "gemma3_text", "gpt_oss", "glm4_moe", "phi3", "mixtral", "olmo3"]
TYPES += ["minimax_m2"]
PROMPTS = [tiny.prompt_of(length) for length in (1, 20, 48, 49, 150)]
CONVERTED = {"page_size": 24, "kv_layout": "vectorized_5d", "kv_checksum": True}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return architectures.save(tmp_path_factory.mktemp("gemma"), "gemma3_text")


@pytest.mark.parametrize("model_type", TYPES)
def test_a_converting_handoff_gives_the_tokens_of_the_plain_forward_pass(tmp_path, model_type):
    reference = PlainReference(architectures.save(tmp_path, model_type))
    with Cluster(tmp_path) as cluster:
        start_workers(cluster, {"a": {}}, {"b": CONVERTED}, chunked_prefill_size=40)
        check_pair(cluster, reference, "a", "b", PROMPTS, 24)
        assert max(logprob_errors(cluster, reference, "a", "b", PROMPTS, 8)) < 1e-3
        assert "converted" in terms(cluster, "a", "b")
        cluster.await_idle()


def test_prefix_caches_retraction_and_ngram_drafts_change_no_token(gemma):
    reference = PlainReference(gemma)
    prompts = [tiny.prompt_of(6, seed) * 4 for seed in range(4)]
    expected = [reference.greedy(prompt, 180) for prompt in prompts]
    decode = {"decode__speculative_algorithm": "ngram", "decode__max_total_tokens": 384}
    with Up(gemma, "--transport=grpc", **decode) as mesh:
        assert mesh.tokens_at_once(prompts, 180) == expected
        again = mesh.request(prompts[0], 180).json()
        assert again["choices"][0]["token_ids"] == expected[0]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        worker = mesh.workers()["decode-0"]
        assert worker["requests_retracted"] > 0
        assert worker["guesses_accepted"] > 0


def test_an_answer_outlives_its_decode_worker_and_ends_on_another_workers_replica(gemma):
    expected = PlainReference(gemma).greedy(PROMPTS[1], 220)
    with Cluster(gemma) as cluster:
        cluster.bootstrap(lease_s=60)
        cluster.gateway()
        cluster.worker("prefill-0")
        first = cluster.worker("decode-0")
        second = cluster.worker("decode-1", data_parallel_size=2)
        for name in ("decode-0", "decode-1"):
            cluster.await_paired(name, "prefill-0")
        second.send(signal.SIGSTOP)
        stream = events(cluster.request(PROMPTS[1], 220, stream=True))
        start = [next(stream) for _ in range(3)]
        first.send(signal.SIGKILL)
        second.send(signal.SIGCONT)
        assert streamed_ids([*start, *stream]) == expected
        assert cluster.workers()["decode-1"]["kv_bytes_received"] > 0


def test_up_stops_with_the_reason_when_a_model_fails_the_start_up_check(tmp_path):
    result = run_cli("up", "--port=0", "--model", architectures.save(tmp_path, "roberta"))
    assert result.returncode == 2
    assert "differ" in result.stderr
    assert "Traceback" not in result.stderr
