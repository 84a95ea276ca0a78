"""Each kind of cache, and each architecture whose KV the two engines share, on tiny models."""

import pytest

from pdmesh.integrations.vllm.support import SHARED_ARCHITECTURES
from tests.support import families, pairs, tiny
from tests.support.processes import Cluster
from tests.vllm.support import TINY_SHAPE, WITH_TORCHVISION, counters, start_workers, vllm

pytestmark = pytest.mark.slow

PAIRS = [("vllm", "vllm"), ("vllm", "own"), ("own", "vllm")]
WINDOW = 70
HEADS = {"head_dim": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
HYBRID = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128}
# These are the only sizes that vLLM's latent attention has on a CPU.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def save_without_mtp_head(folder, name, **changes):
    families.FAMILIES[name].build(0, **changes).bfloat16().save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


MODELS = {
    "MistralForCausalLM": lambda to: tiny.save_model(to, "Mistral", sliding_window=WINDOW, **HEADS),
    "Qwen2ForCausalLM": lambda to: tiny.save_model(to, "Qwen2", **TINY_SHAPE),
    "Qwen3ForCausalLM": lambda to: tiny.save_model(to, "Qwen3", **HEADS),
    "Qwen3MoeForCausalLM": lambda to: families.save(to, "qwen3_moe", **HEADS),
    "DeepseekV3ForCausalLM": lambda to: save_without_mtp_head(to, "deepseek", **LATENT),
}


def check_cold_and_cached(mesh, reference, pair, lengths):
    """The prompts are prefixes of one another, so that later ones hit the prefix caches."""
    mesh.post("/flush_cache")
    longest = tiny.prompt_of(max(lengths))
    for length in (*lengths, *reversed(lengths)):
        pairs.check_pair(mesh, reference, *pair, [longest[:length]], 6)
    mesh.await_idle()
    assert counters(mesh, f"decode-{pair[1]}", "prompt_tokens_computed", "handoffs_failed") == [
        0,
        0,
    ]


def test_every_shared_architecture_has_a_test():
    others = {"LlamaForCausalLM", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"}
    assert set(MODELS) | others == SHARED_ARCHITECTURES


@pytest.mark.parametrize("architecture", MODELS)
def test_kv_crosses_between_the_engines(architecture, tmp_path):
    folder = MODELS[architecture](tmp_path)
    is_latent = "Deepseek" in architecture
    prefills = {"vllm": vllm(None if is_latent else 32), "own": {}}
    decodes = {"vllm": vllm(None if is_latent else 128), "own": {"page_size": 64}}
    with Cluster(folder) as mesh:
        start_workers(mesh, prefills, decodes, kv_checksum=True, context_length=1024)
        for pair in PAIRS:
            check_cold_and_cached(mesh, tiny.Reference(folder), pair, [300, 257, 256, 70, 33, 1])


def test_full_and_window_layers_in_several_of_vllms_groups_cross_with_unequal_blocks(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    shape = {"num_hidden_layers": 6, "layer_types": kinds, "sliding_window": WINDOW}
    folder = tiny.save_model(tmp_path, "Gemma2", query_pre_attn_scalar=32, **shape, **HEADS)
    workers = {32: vllm(32, chunked_prefill_size=64), 128: vllm(128)}
    with Cluster(folder) as mesh:
        start_workers(mesh, workers, workers, kv_checksum=True)
        for pair in ((32, 128), (128, 32), (32, 32)):
            check_cold_and_cached(mesh, tiny.Reference(folder), pair, [440, 385, 300, 257, 71, 1])


@pytest.mark.parametrize("is_multimodal", [False, True])
def test_recurrent_states_cross_between_the_engines(tmp_path, is_multimodal):
    """vLLM computes this model only in bfloat16, so logprobs are compared and not tokens."""
    if is_multimodal:  # This one has an MTP head, which keeps the family's head size.
        folder = families.save(tmp_path, "qwen3_5", **HYBRID | {"head_dim": 32})
    else:
        folder = save_without_mtp_head(tmp_path, "qwen3_5", **HYBRID)
    workers = {"vllm": vllm(None, dtype="bfloat16", env=WITH_TORCHVISION), "own": {}}
    prompts = [tiny.prompt_of(length) for length in (2, 3, 70, 256, 700)]
    with Cluster(folder) as mesh:
        start_workers(mesh, workers, workers, kv_checksum=True, context_length=1024)
        for pair in PAIRS * 2:
            errors = pairs.logprob_errors(mesh, tiny.Reference(folder), *pair, prompts, 6)
            assert max(errors) < 0.3, pair
        mesh.await_idle()
        assert counters(mesh, "decode-vllm", "prompt_tokens_computed") == [0]


def test_states_are_sliced_between_one_rank_and_two_and_survive_preemption(tmp_path):
    folder = save_without_mtp_head(tmp_path, "qwen3_5", **HYBRID)
    reference = tiny.Reference(folder)
    settings = {"dtype": "bfloat16", "env": WITH_TORCHVISION, "tensor_parallel_size": 2}
    prefills = {2: vllm(None, **settings), "own": {}}
    # Four requests fit in this pool, until they outgrow their first blocks.
    small = vllm(None, "--num-gpu-blocks-override 10", prefix_cache=False, **settings)
    with Cluster(folder) as mesh:
        start_workers(
            mesh, prefills, {2: small, "own": {}}, context_length=1024, max_total_tokens=None
        )
        (block_size,) = counters(mesh, "decode-2", "page_size")
        prompts = [tiny.prompt_of(block_size - 3, seed) for seed in range(6)]
        for pair in ((2, "own"), ("own", 2)):
            errors = pairs.logprob_errors(mesh, reference, *pair, prompts, 20)
            assert max(errors) < 0.3, pair
        mesh.await_idle()
        assert counters(mesh, "decode-2", "requests_retracted") != [0]


def test_each_of_two_ranks_gets_the_whole_latent(tmp_path):
    folder = MODELS["DeepseekV3ForCausalLM"](tmp_path)
    with Cluster(folder) as mesh:
        decode = vllm(None, tensor_parallel_size=2)
        start_workers(mesh, {"own": {}}, {2: decode}, kv_checksum=True, context_length=1024)
        check_cold_and_cached(mesh, tiny.Reference(folder), ("own", 2), [70, 16])


def test_fp8_kv_crosses_between_the_engines(model, reference):
    workers = {"vllm": vllm(dtype="bfloat16", kv_cache_dtype="fp8_e4m3"), "own": {}}
    with Cluster(model) as mesh:
        start_workers(mesh, workers, workers, kv_checksum=True)
        for pair in PAIRS:
            errors = pairs.logprob_errors(mesh, reference, *pair, [tiny.prompt_of(99)], 8)
            assert 0 < sum(errors) / len(errors) < 1, pair
