"""Runs each large model family through real workers of different parallel shapes."""

import pytest

from tests.support import mimo_v2_5, quantise, tiny
from tests.support.families import FAMILIES
from tests.support.pairs import check_pair, logprob_errors, start_workers, through
from tests.support.processes import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOLERANCE = 1e-3
PROMPTS = [tiny.prompt_of(length) for length in (1, 20, 48, 49, 300)]
SHAPES = {
    "tp1": {},
    "tp2": {"tp_size": 2, "page_size": 24, "kv_layout": "vectorized_5d"},
    "tp4": {"tp_size": 4, "kv_checksum": True},
    "tep4": {"tp_size": 4, "ep_size": 4},
    "dep4": {"tp_size": 4, "ep_size": 4, "dp_size": 4, "enable_dp_attention": True},
    "dp2-tp2-ep2": {"tp_size": 4, "ep_size": 2, "dp_size": 2, "enable_dp_attention": True},
}
UNEQUAL_TP = [("tp1", "tp2"), ("tp2", "tp1"), ("tp1", "tp4")]
EXPERT_SHAPES = [("dep4", "tp4"), ("tep4", "dep4")]
WITH_EXPERTS = [name for name in FAMILIES if name != "qwen3_5"]


def start(cluster, pairs, **decode):
    prefills = {name: SHAPES[name] for name, _ in pairs}
    decodes = {name: SHAPES[name] | decode for _, name in pairs}
    start_workers(
        cluster, prefills, decodes, transport="auto", chunked_prefill_size=80, prefix_cache=False
    )


def check(cluster, reference, pairs):
    for pair in pairs:
        check_pair(cluster, reference, *pair, PROMPTS, 24)
        largest = max(logprob_errors(cluster, reference, *pair, PROMPTS, 8))
        print(f"\n{' to '.join(pair)}: largest logprob error {largest:.1e}")
        assert largest < TOLERANCE
        ((first, _),) = through(cluster, *pair, PROMPTS[-1:], 2, score_prompt=True)
        exact = reference.logits(PROMPTS[-1]).log_softmax(1)
        expected = [float(exact[at, token]) for at, token in enumerate(PROMPTS[-1][1:])]
        assert [token.logprob for token in first.prompt] == pytest.approx(expected, abs=TOLERANCE)
    cluster.await_idle()


@pytest.mark.parametrize("name", FAMILIES)
def test_unequal_tensor_parallel_sizes_match_transformers(checkpoint, name):
    with Cluster(checkpoint(name)) as cluster:
        start(cluster, UNEQUAL_TP)
        check(cluster, tiny.Reference(checkpoint(name)), UNEQUAL_TP)
        if name == "deepseek":
            received = {cluster.workers()[f"decode-tp{n}"]["kv_bytes_received"] for n in (1, 4)}
            # Each prompt is sent twice, and the longest once more for its prompt logprobs.
            pages = 2 * (1 + 2 + 3 + 4 + 19) + 19
            # Each latent is transferred once, however many ranks the decode worker has.
            assert received == {pages * 16 * 3 * 48 * 4}


def test_a_fused_fp8_mimo_matches_the_same_weights_unfused_on_1_2_and_4_ranks(tmp_path):
    published, unfused = mimo_v2_5.save(tmp_path / "right")
    _, misread = mimo_v2_5.save(tmp_path / "wrong", mimo_v2_5.split_three_ways)
    pairs = [("tp1", "tp1"), ("tp2", "tp2"), ("tp4", "tp4"), ("tp4", "tp2")]
    with Cluster(published) as cluster:
        start(cluster, pairs)
        check(cluster, tiny.Reference(unfused), pairs)
        for pair in pairs:
            assert max(logprob_errors(cluster, tiny.Reference(misread), *pair, PROMPTS, 8)) > 1


def test_a_fused_mimo_drafts_with_all_its_mtp_layers_after_a_handoff(tmp_path):
    published, unfused = mimo_v2_5.save(tmp_path, predictable=True)
    pairs = [("tp2", "dp2-tp2-ep2")]
    with Cluster(published) as cluster:
        start(cluster, pairs, speculative_algorithm="nextn", speculative_num_steps=4)
        check(cluster, tiny.Reference(unfused), pairs)
        decode = cluster.workers()["decode-dp2-tp2-ep2"]
        assert decode["guesses_accepted"] > 0.2 * decode["guesses_checked"] > 0


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_expert_parallel_shapes_match_transformers(checkpoint, name):
    with Cluster(checkpoint(name)) as cluster:
        start(cluster, EXPERT_SHAPES, overlap_scheduling=True)
        check(cluster, tiny.Reference(checkpoint(name)), EXPERT_SHAPES)
        # A lone request goes to each replica in turn, while the other three are idle.
        together = through(cluster, "tep4", "dep4", PROMPTS, 4, logprobs=2)
        for _ in range(4):
            assert through(cluster, "tep4", "dep4", PROMPTS[2:3], 4, logprobs=2) == together[2:3]


@pytest.mark.parametrize(
    ("name", "form"), [("qwen3_5_moe", "nvfp4-modelopt"), ("deepseek", "fp8-blocks")]
)
def test_a_quantised_model_drafts_on_replicas_that_share_their_experts(
    checkpoint, tmp_path, name, form
):
    quantised, floats = quantise.save(checkpoint(name, True), tmp_path, form)
    pairs = [("tp2", "dp2-tp2-ep2")]
    with Cluster(quantised) as cluster:
        start(cluster, pairs, speculative_algorithm="nextn")
        check(cluster, tiny.Reference(floats), pairs)
        decode = cluster.workers()["decode-dp2-tp2-ep2"]
        assert decode["guesses_accepted"] > 0.2 * decode["guesses_checked"]
