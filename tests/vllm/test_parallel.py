"""vLLM workers with several ranks."""

import pytest

from tests.support import pairs, tiny
from tests.support.processes import Cluster
from tests.vllm.support import counters, start_workers, vllm

pytestmark = pytest.mark.slow

PROMPTS = [tiny.prompt_of(length) for length in (1, 31, 32, 33, 129, 300)]


def test_kv_crosses_between_one_rank_and_two(model, reference):
    workers = {1: vllm(32), 2: vllm(64, tensor_parallel_size=2), "own": {}}
    with Cluster(model) as mesh:
        start_workers(mesh, workers, workers, transport="nixl", kv_checksum=True)
        for pair in ((1, 2), (2, 1), (2, 2), ("own", 2), (2, "own")):
            mesh.post("/flush_cache")
            pairs.check_pair(mesh, reference, *pair, PROMPTS, 8)
        sampled = {"temperature": 1, "seed": 4, "grammar": "start: /[a-f]{200}/"}
        expected = pairs.through(mesh, "own", "own", PROMPTS, 8, **sampled)
        assert pairs.through(mesh, 2, 2, PROMPTS, 8, **sampled) == expected
        mesh.await_idle()
        assert counters(mesh, "decode-2", "prompt_tokens_computed") == [0]


def test_ranks_that_share_a_head_each_get_it(tmp_path):
    folder = tiny.save_model(tmp_path, hidden_size=128, num_key_value_heads=1)
    workers = {2: vllm(tensor_parallel_size=2), "own": {}}
    with Cluster(folder) as mesh:
        start_workers(mesh, workers, workers)
        for pair in (("own", 2), (2, "own")):
            pairs.check_pair(mesh, tiny.Reference(folder), *pair, PROMPTS, 8)


def test_each_data_parallel_engine_is_a_replica(model, reference):
    workers = {0: vllm(data_parallel_size=2)}
    with Cluster(model) as mesh:
        start_workers(mesh, workers, workers)
        for prompt in PROMPTS[-1:] * 2:  # Idle replicas take turns, so neither has the other's KV.
            pairs.check_pair(mesh, reference, 0, 0, [prompt], 8)
        assert counters(mesh, "prefill-0", "prompt_tokens_cached") == [0]
        assert mesh.tokens_at_once(PROMPTS, 8) == [reference.greedy(p, 8) for p in PROMPTS]
        mesh.await_idle()
        assert counters(mesh, "decode-0", "pages_total") == [2 * 4096 // 32]
