"""The hybrid, window, latent and MoE families in one process, against transformers."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.errors import StartupError
from pdmesh.kernels.cpu.precision import instruction_sets
from pdmesh.kv.spans import TokenSpan
from pdmesh.sampling.params import SamplingParams
from tests.support import families, quantise, tiny
from tests.support.families import FAMILIES
from tests.support.fusion import assert_one_call_gives_the_bits_of_many
from tests.support.loaded import Loaded, edit_config, fetch
from tests.support.needs import need

ENDS = [1, 2, 40, 147, 148, 149, 150]
IN_INTEGERS = {"dtype": "bfloat16", "weight_dtype": "int4", "activation_dtype": "int8"}
NATIVE_ATTENTION_IN_TORCH = {
    "dtype": "bfloat16",
    "attention_backend": "torch",
    "prefill_attention_backend": "native",
}
TOKENS = tiny.prompt_of(150)
WITH_MTP_HEADS = [name for name, family in FAMILIES.items() if family.mtp_names]


def assert_matches_transformers(folder, reference_folder=None, **settings):
    expected = tiny.Reference(reference_folder or folder).logits(TOKENS)[[end - 1 for end in ENDS]]
    for backend in ("auto", "torch"):
        found = Loaded(folder, attention_backend=backend, **settings).logits([TOKENS], ENDS)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", ["nhd", "vectorized_5d"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(checkpoint, name, layout):
    assert_matches_transformers(checkpoint(name), kv_layout=layout)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek", {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": None}),
        ("deepseek", {"attention_bias": True, "n_shared_experts": 2, "norm_topk_prob": False}),
        ("granite_moe", {"attention_bias": True, "tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 3}),
        ("qwen3_5_moe", {"layer_types": None, "tie_word_embeddings": True}),
        (
            "mimo",
            {"attention_value_scale": None, "routed_scaling_factor": 2.0, "attention_bias": True},
        ),
    ],
)
def test_each_variant_of_a_family_matches_transformers(tmp_path, name, changes):
    assert_matches_transformers(families.save(tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("name", "no_experts"),  # Choosing experts needs values, which the meta device lacks.
    [
        ("qwen3_5", {}),
        ("mimo", {"mlp_layer_types": ["dense"] * 3}),
        ("deepseek", {"first_k_dense_replace": 3}),
    ],
)
def test_the_reference_kernels_keep_every_tensor_on_their_device(tmp_path, name, no_experts):
    folder, _ = quantise.save(
        families.save(tmp_path / "a", name, **no_experts), tmp_path, "nvfp4-modelopt"
    )
    assert Loaded(folder, device="meta").logits([TOKENS], [70, 71]).device.type == "meta"


def test_the_published_mimo_keys_mean_what_those_of_transformers_do(tmp_path):
    ropes = {
        kind: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.5}
        for kind, theta in (("full_attention", 900.0), ("sliding_attention", 70.0))
    }
    layers = {
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "mlp_layer_types": ["sparse", "dense", "sparse"],
    }
    saved = families.save(tmp_path / "a", "mimo", rope_parameters=ropes, rms_norm_eps=0.1, **layers)
    assert_matches_transformers(
        edit_config(saved, tmp_path / "b", families.publish_mimo_keys), saved
    )


def test_experts_may_be_stored_one_by_one_or_together(checkpoint, tmp_path):
    folder = edit_config(checkpoint("qwen3_moe"), tmp_path, lambda _: None)
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.layers.0.mlp.experts", "model.layers.2.mlp.experts"):
        gate, up, down = (
            torch.stack([tensors.pop(f"{name}.{i}.{kind}_proj.weight") for i in range(6)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{name}.gate_up_proj": torch.cat([gate, up], 1), f"{name}.down_proj": down}
    save_file(tensors, folder / "model.safetensors")
    assert_matches_transformers(folder, checkpoint("qwen3_moe"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen3_5", {"mamba_ssm_dtype": "bfloat16"}),
        *((name, {"dtype": "bfloat16"}) for name in ("qwen3_5", "mimo", "deepseek")),
        ("qwen3_5_moe", IN_INTEGERS),
    ],
)
def test_native_logits_do_not_depend_on_batch_chunk_page_size_or_layout(checkpoint, name, settings):
    need(instruction_sets(), "the native kernels")
    tokens = tiny.prompt_of(90)
    others = [tiny.prompt_of(90, seed) for seed in (1, 2)]
    alone = Loaded(checkpoint(name), **settings).logits([tokens], [90])
    for page_size, layout, ends in [(1, "hnd", range(1, 91)), (24, "vectorized_5d", [17, 89, 90])]:
        loaded = Loaded(checkpoint(name), page_size=page_size, kv_layout=layout, **settings)
        assert torch.equal(loaded.logits([tokens, *others], ends)[-1:], alone)


@pytest.mark.parametrize("settings", [{}, IN_INTEGERS], ids=["float32", "integers"])
@pytest.mark.parametrize("name", FAMILIES)
def test_all_layers_in_one_call_give_the_bits_that_they_give_one_by_one(checkpoint, name, settings):
    assert_one_call_gives_the_bits_of_many(checkpoint(name), **settings)


def test_latent_attention_without_a_query_rank_runs_in_one_call(tmp_path):
    folder = families.save(tmp_path, "deepseek", q_lora_rank=None, rope_interleave=False)
    assert_one_call_gives_the_bits_of_many(folder)


def test_a_projection_whose_parts_are_quantised_differently_runs_in_one_call(checkpoint, tmp_path):
    folder, _ = quantise.save(checkpoint("qwen3_5_moe"), tmp_path, "fp8-blocks")
    assert len(Loaded(folder).model._layers[0].describe().mixer.in_proj.parts) > 1
    assert_one_call_gives_the_bits_of_many(folder)


@pytest.mark.parametrize(
    ("name", "settings", "max_error"),
    [
        ("qwen3_5", {"mamba_ssm_dtype": "bfloat16"}, 0.1),
        ("qwen3_5", {"dtype": "bfloat16"}, 0.5),
        ("qwen3_5", {"dtype": "bfloat16", "attention_backend": "torch"}, 0.5),
        ("mimo", {"dtype": "bfloat16"}, 0.1),
        ("mimo", {"dtype": "bfloat16", "decode_attention_backend": "torch"}, 0.1),
        ("mimo", NATIVE_ATTENTION_IN_TORCH, 0.2),
        ("qwen3_5", {"weight_dtype": "int8", "activation_dtype": "int8"}, 0.5),
        ("mimo", {"dtype": "float16"}, 0.1),
        ("deepseek", {"dtype": "float16"}, 0.1),
        ("deepseek", {"kv_cache_dtype": "fp8_e4m3", "kv_layout": "vectorized_5d"}, 0.5),
    ],
)
def test_a_narrower_type_takes_effect_and_stays_close(checkpoint, name, settings, max_error):
    wide = Loaded(checkpoint(name)).logits([TOKENS], ENDS)
    narrow = Loaded(checkpoint(name), **settings).logits([TOKENS], ENDS)
    assert 1e-4 < (wide - narrow).abs().mean() < max_error


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", WITH_MTP_HEADS)
def test_an_mtp_head_drafts_what_its_reference_does_also_after_a_rejection(
    checkpoint, name, backend
):
    folder = checkpoint(name)
    prompt = tiny.prompt_of(50)
    answer = tiny.Reference(folder).greedy(prompt, 5)
    loaded = Loaded(folder, speculative_algorithm="nextn", attention_backend=backend)
    runner = ModelRunner(loaded.model, loaded.kv_memory)
    pages = loaded.page_table(range(9))

    def step(start, ids, draft_tokens=(), next_token=None):
        token_ids = [*ids, *draft_tokens]
        span = TokenSpan(start, start + len(token_ids), pages, num_draft_tokens=len(draft_tokens))
        sampling = None if next_token else SamplingParams()
        num_to_draft = 0 if next_token else 4
        sequence = SequenceInput(span, token_ids, sampling, next_token, num_to_draft)
        (output,) = runner.run(ModelInput([sequence], draft_steps=num_to_draft))
        return [token.id for token in output.tokens], output.new_draft_tokens

    def expected(first, last):
        drafts = families.reference_drafts(folder, name, prompt + answer[:last], 4)
        return answer[first:last], drafts

    step(0, prompt[:30], next_token=prompt[30])
    assert step(30, prompt[30:]) == expected(0, 1)
    assert step(50, answer[:1], [*answer[1:3], answer[3] ^ 1, 7]) == expected(1, 4)
    assert step(53, answer[3:4]) == expected(4, 5)


def test_sequences_that_draft_to_different_depths_each_get_their_own_draft_tokens(checkpoint):
    folder = checkpoint("mimo")
    reference = tiny.Reference(folder)
    loaded = Loaded(folder, speculative_algorithm="nextn")
    runner = ModelRunner(loaded.model, loaded.kv_memory)
    texts = [tiny.prompt_of(40, seed) for seed in range(3)]
    start = 0
    # A step that drafts little must still fill the later layers' caches.
    for depths in [(0, 1, 4), (0, 2, 0), (1, 0, 0), (4, 3, 2)]:
        sequences = []
        for key, (text, depth) in enumerate(zip(texts, depths, strict=True)):
            span = TokenSpan(start, len(text), loaded.page_table(range(5 * key, 5 * key + 5)))
            sequences.append(SequenceInput(span, text[start:], SamplingParams(), 0, depth, key=key))
        outputs = runner.run(ModelInput(sequences, draft_steps=max(depths)))
        start = len(texts[0])
        texts = [text + reference.greedy(text, 1) for text in texts]
        assert [len(output.new_draft_tokens) for output in outputs] == list(depths)
    assert [output.new_draft_tokens for output in outputs] == [
        families.reference_drafts(folder, "mimo", text, depth)
        for text, depth in zip(texts, depths, strict=True)
    ]


def test_an_mtp_head_has_as_many_layers_as_the_checkpoint(checkpoint, tmp_path):
    folder = edit_config(checkpoint("mimo"), tmp_path, lambda _: None)
    assert fetch(folder)[1].cache_groups[-1].num_layers == 3
    tensors = load_file(folder / "model.safetensors")
    kept = {name: x for name, x in tensors.items() if not re.search(r"mtp.layers.[12]", name)}
    save_file(kept, folder / "model.safetensors")
    assert fetch(folder)[1].cache_groups[-1].num_layers == 1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("deepseek", {"n_group": 3}, "3 equal groups of 16 experts"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("mimo", {"hybrid_layer_pattern": [0, 1]}, "num_hidden_layers entries"),
        (
            "qwen3_5_moe",
            {"layer_types": ["linear_attention"] * 4},
            "none of its layers has attention",
        ),
        ("qwen3_5_moe", {"layer_types": ["mamba"] * 4}, "layer_types has mamba"),
        ("qwen3_5", {"text_config": 3}, "text_config must be an object"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(checkpoint, tmp_path, name, change, message):
    with pytest.raises(StartupError, match=message):
        fetch(edit_config(checkpoint(name), tmp_path, lambda config: config.update(change)))


def test_the_serving_code_names_no_model_family():
    root = Path(__file__).parents[3]
    names = re.compile(r"\bllama(?!.server|.cpp)|mistral|qwen|mimo|deepseek|granite", re.I)
    folders = [f"pdmesh/{x}" for x in ("kv", "kv_transfer", "sampling", "engine", "worker")]
    files = [p for x in [*folders, "services", "gateway"] for p in (root / x).rglob("*.py")]
    files = [path for path in files if path.parent.name != "parsers"]  # A format is a family's.
    assert len(files) > 50
    assert [path for path in files if names.search(path.read_text())] == []
