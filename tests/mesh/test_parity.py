"""Checks that a mesh's greedy tokens equal transformers', on each transport and aggregated."""

import pytest

from tests.support import tiny
from tests.support.needs import DISTINCT_TRANSPORTS, TRANSPORTS, need_transport, quick
from tests.support.parity import check_parity
from tests.support.processes import Up

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 255, 256, 257, 513, 2000]


@pytest.mark.parametrize("transport", quick(TRANSPORTS, *DISTINCT_TRANSPORTS))
def test_greedy_tokens_equal_transformers_alone_and_16_at_once(model, reference, transport):
    need_transport(transport)
    with Up(model, "--transport", transport) as mesh:
        check_parity(mesh, reference, transport, list(map(tiny.prompt_of, LENGTHS)), 20)


def test_two_cache_groups_cross_in_another_geometry_through_small_pools(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    folder = tiny.save_model(tmp_path, "Qwen3", head_dim=32, **windows)
    settings = {
        "workers__page_size": 12,
        "workers__kv_layout": "vectorized_5d",
        "workers__max_total_tokens": 144,
        "decode__max_running_requests": 1,
        "decode__decode_extra_slots": 0,
        "prefill__chunked_prefill_size": 7,
        "prefill__attention_backend": "torch",
    }
    prompts = [tiny.prompt_of(length) for length in (1, 11, 12, 13, 50, 100, 130)]
    with Up(folder, "--transport=grpc", **settings) as mesh:
        check_parity(mesh, tiny.Reference(folder), "grpc", prompts, 14, windows=[0, 20, 20])


def test_the_aggregated_mode_matches_transformers(model, reference):
    prompts = list(map(tiny.prompt_of, LENGTHS))
    with Up(model, "--prefill=0", gateway__local_prefill="fallback") as mesh:
        assert mesh.tokens_at_once(prompts, 20) == [reference.greedy(p, 20) for p in prompts]
        (decode,) = mesh.workers().values()
    assert decode["prompt_tokens_computed"] == sum(LENGTHS)
    assert "local_prefill" not in decode["fallbacks"]
