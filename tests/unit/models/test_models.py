"""The dense families in one process, against transformers, and the settings that load them."""

import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdmesh.config.settings import DecodeSettings
from pdmesh.engine import build
from pdmesh.errors import StartupError
from pdmesh.kernels import select
from pdmesh.kernels.cpu.precision import instruction_sets
from pdmesh.kv.spans import TokenSpan
from tests.support import architectures, tiny
from tests.support.fusion import assert_one_call_gives_the_bits_of_many
from tests.support.loaded import Loaded, edit_config, fetch
from tests.support.needs import need

STRETCH = {"rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCH
YARN = {"rope_type": "yarn"} | STRETCH
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
VARIANTS = {
    "llama": {},
    "llama-tied-float32": {"tie_word_embeddings": True, "dtype": torch.float32},
    "llama-biased-sharded": {"attention_bias": True, "mlp_bias": True, "shard_size": "40KB"},
    "llama-llama3-float16": {"rope_parameters": LLAMA3, "dtype": torch.float16},
    "llama-linear": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "llama-dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "mistral": {"sliding_window": None, "head_dim": 24},
    "mistral-window": {"sliding_window": 33},
    "qwen2": {},
    "qwen2-yarn": {"rope_parameters": YARN, "max_position_embeddings": 256},
    "qwen2-mixed-windows": WINDOWED,
    "qwen3": {"head_dim": 32, "num_key_value_heads": 1},
    "qwen3-yarn-tuned": {
        "rope_parameters": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 1.3},
        "max_position_embeddings": 256,
    },
}


def save_variant(folder, variant):
    family = variant.split("-")[0].title()
    return tiny.save_model(folder, family, **VARIANTS[variant])


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers(tmp_path, variant):
    folder = save_variant(tmp_path, variant)
    tokens = tiny.prompt_of(150)
    ends = [1, 40, 147, 148, 149, 150]
    expected = tiny.Reference(folder).logits(tokens)[[end - 1 for end in ends]]
    for backend in ("auto", "torch"):
        found = Loaded(folder, attention_backend=backend).logits([tokens], ends)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_model_without_a_family_is_served_through_transformers(tmp_path):
    folder = architectures.save(tmp_path, "gemma2")
    assert architectures.largest_error(Loaded(folder), folder) < 1e-3


def test_older_rope_and_window_keys_mean_what_the_newer_ones_do(tmp_path):
    new = tiny.save_model(tmp_path / "new", "Qwen2", **WINDOWED, rope_parameters=YARN)

    def use_older_keys(config):
        rope = config.pop("rope_parameters")
        del config["layer_types"]
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}

    _, spec = fetch(new)
    assert [layer.mixer.window for layer in spec.layers] == [0, 20, 20]
    tokens = [tiny.prompt_of(90)]
    old = Loaded(edit_config(new, tmp_path / "old", use_older_keys))
    assert torch.equal(old.logits(tokens, [90]), Loaded(new).logits(tokens, [90]))


def test_native_logits_do_not_depend_on_batch_chunk_page_size_or_layout(model):
    need(instruction_sets(), "the native kernels")
    tokens = tiny.prompt_of(90)
    others = [tiny.prompt_of(90, seed) for seed in (1, 2)]
    alone = Loaded(model, attention_backend="native").logits([tokens], [90])
    for page_size, layout, ends in [(1, "hnd", range(1, 91)), (24, "vectorized_5d", [17, 89, 90])]:
        loaded = Loaded(model, attention_backend="native", page_size=page_size, kv_layout=layout)
        assert torch.equal(loaded.logits([tokens, *others], ends)[-1:], alone)


@pytest.mark.parametrize("setting", ["dtype", "kv_cache_dtype"])
def test_a_narrower_type_takes_effect_and_stays_close(model, reference, setting):
    tokens = tiny.prompt_of(40)
    loaded = Loaded(model, **{setting: "float16"})
    error = (loaded.logits([tokens], [40])[0] - reference.logits(tokens)[-1]).abs().max()
    assert loaded.geometry.dtype == "float16"
    assert 1e-4 < error < 0.1


def test_an_fp8_kv_cache_takes_its_scales_from_the_checkpoint(model, reference, tmp_path):
    def error_with(scale):
        folder = shutil.copytree(model, tmp_path / str(scale))
        names = [f"model.layers.{i}.self_attn.{x}_scale" for i in range(3) for x in "kv"]
        scales = {name: torch.tensor(scale) for name in names}
        save_file(load_file(model / "model.safetensors") | scales, folder / "model.safetensors")
        found = Loaded(folder, kv_cache_dtype="fp8_e4m3").logits([tokens], [40])[0]
        return (found - reference.logits(tokens)[-1]).abs().mean()

    tokens = tiny.prompt_of(40)
    assert error_with(0.05) < 0.3 < error_with(1e-3)  # The values overflow the second.


def test_each_phase_attends_on_its_own_back_end(model):
    need(instruction_sets(), "the native kernels")
    spans = [
        TokenSpan(0, 20, [[0, 1]], is_prompt=True),
        TokenSpan(0, 20, [[2, 3]], is_prompt=False),
    ]

    def logits(**backends):
        loaded = Loaded(model, **backends)
        return loaded.forward(tiny.prompt_of(20) * 2, spans)

    native = logits()
    for row, setting in enumerate(["prefill_attention_backend", "decode_attention_backend"]):
        mixed = logits(**{setting: "torch"})
        is_changed = [not torch.equal(*rows) for rows in zip(mixed, native, strict=True)]
        assert is_changed == [row == 0, row == 1]
        torch.testing.assert_close(mixed, native, atol=1e-3, rtol=0)


def test_the_reference_kernels_keep_every_tensor_on_their_device(model):
    # Mixing a CPU tensor into a computation fails on the meta device, as it would on a GPU.
    loaded = Loaded(model, device="meta")
    assert loaded.logits([tiny.prompt_of(20)], [19, 20]).device.type == "meta"
    assert loaded.geometry.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel, and pdmesh's own families are"),
        ({"quantization_config": {"quant_method": "awq"}}, "it is quantised by awq"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type is 'longrope'"),
        ({"quantization_config": {"transform_config": {"r": 1}}}, "transform_config is"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"intermediate_size": 100}, r"gate_proj.weight .* \(104, 64\), .* calls for \(100, 64\)"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(model, tmp_path, change, message):
    folder = edit_config(model, tmp_path, lambda config: config.update(change))
    with pytest.raises(StartupError, match=message) as raised:
        Loaded(folder, model_impl="native")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_length": 5000}, "--context-length is 5000, and the model's limit is 4096"),
        ({"speculative_algorithm": "nextn"}, "needs a multi-token-prediction head"),
        ({"tensor_parallel_size": 3}, "4 heads and 2 KV heads split only over 1, 2, 4"),
        ({"kv_layout": "vectorized_5d", "page_size": 6}, "--page-size to be a multiple of 4"),
        ({"decode_attention_backend": "native", "dtype": "float16"}, "--decode-attention-backend"),
        ({"device": "tpu"}, "--device tpu can't be used"),
        ({"attention_backend": "native", "dtype": "float16"}, "needs --device cpu and --dtype"),
        (
            {"weight_dtype": "int8", "activation_dtype": "int8", "dtype": "float16"},
            "--activation-dtype int8 needs --device cpu and --dtype float32 or bfloat16",
        ),
    ],
)
def test_settings_that_the_model_or_device_cannot_meet_are_refused(model, settings, message):
    with pytest.raises(StartupError, match=message):
        Loaded(model, **settings)


def test_without_the_native_kernels_auto_says_so_and_native_is_refused(monkeypatch, caplog):
    monkeypatch.setattr(select, "instruction_sets", list)
    fallbacks = Counter()
    assert build.choose_kernels(DecodeSettings(), 0, fallbacks)[0].name == "torch"
    assert "install a C++ compiler" in caplog.text
    assert fallbacks == {"kernels": 1}
    with pytest.raises(StartupError, match="weren't built"):
        build.choose_kernels(DecodeSettings(attention_backend="native"), 1, fallbacks)
    in_integers = DecodeSettings(weight_dtype="int8", activation_dtype="int8")
    with pytest.raises(StartupError, match=r"--activation-dtype int8 can't run.*weren't built"):
        build.choose_kernels(in_integers, 1, fallbacks)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama-biased-sharded", {"kv_layout": "vectorized_5d", "num_threads": 3}),
        ("qwen2-mixed-windows", {"kv_cache_dtype": "bfloat16"}),
        ("qwen3", {"weight_dtype": "int8"}),
        ("qwen3", {"dtype": "bfloat16", "weight_dtype": "int4", "activation_dtype": "int8"}),
    ],
)
def test_dense_layers_in_one_call_give_the_bits_that_they_give_one_by_one(
    tmp_path, variant, settings
):
    assert_one_call_gives_the_bits_of_many(save_variant(tmp_path, variant), **settings)


@pytest.mark.parametrize("name", ["tied", "qwen3_5_moe"])
def test_int8_weights_take_less_room_and_stay_close_in_any_batch(checkpoint, tmp_path, name):
    need(instruction_sets(), "the native kernels")
    is_tied = name == "tied"
    folder = tiny.save_model(tmp_path, tie_word_embeddings=True) if is_tied else checkpoint(name)
    plain = Loaded(folder)
    rounded = Loaded(folder, weight_dtype="int8")
    sequences = [tiny.prompt_of(40, seed) for seed in (1, 2)]
    found = rounded.logits(sequences[:1], [40])
    errors = [(rounded.logits([x], [4]) - plain.logits([x], [4])).abs().mean() for x in sequences]
    assert 1e-3 < min(errors) < 0.15  # A rounding can tip a choice of experts.
    assert rounded.kernels.weight_bytes < 0.8 * plain.kernels.weight_bytes
    assert torch.equal(rounded.logits(sequences, [7, 39, 40])[-1:], found)
    reference = Loaded(folder, weight_dtype="int8", attention_backend="torch")
    torch.testing.assert_close(reference.logits(sequences[:1], [40]), found, atol=1e-3, rtol=0)


def test_int4_weights_take_less_room_than_int8_and_leave_the_vocabulary_in_int8(tmp_path):
    need(instruction_sets(), "the native kernels")
    folder = tiny.save_model(tmp_path)
    in_int8 = Loaded(folder, weight_dtype="int8")
    in_int4 = Loaded(folder, weight_dtype="int4")
    assert in_int4.kernels.weight_bytes < 0.9 * in_int8.kernels.weight_bytes
    ids = torch.arange(5)
    hidden = in_int4.model._embed(ids)
    assert torch.equal(hidden, in_int8.model._embed(ids))
    assert torch.equal(in_int4.model.logits(hidden), in_int8.model.logits(hidden))
    prompts = [tiny.prompt_of(40)]
    found = in_int4.logits(prompts, [40])
    assert (found - in_int8.logits(prompts, [40])).abs().mean() > 0.01
    reference = Loaded(folder, weight_dtype="int4", attention_backend="torch")
    torch.testing.assert_close(reference.logits(prompts, [40]), found, atol=1e-3, rtol=0)
