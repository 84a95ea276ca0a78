"""The transformers back end in one process."""

import gc
import json
import subprocess
import sys

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from pdmesh.checkpoint.limits import limits_of
from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.errors import StartupError
from pdmesh.kv.spans import TokenSpan
from pdmesh.models.transformers import patterns
from pdmesh.models.transformers.spec import SHARED_ARCHITECTURES
from pdmesh.sampling.params import SamplingParams
from tests.support import architectures, quantise, tiny
from tests.support.architectures import PlainReference, largest_error
from tests.support.loaded import Loaded, edit_config, fetch

TOKENS = tiny.prompt_of(40)
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return architectures.save(tmp_path_factory.mktemp("gemma"), "gemma2")


def refusal(folder, **settings):
    with pytest.raises(StartupError, match="can't serve model") as raised:
        Loaded(folder, **settings)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "gpt2", "olmo3"])
def test_an_architecture_without_a_family_matches_its_plain_forward_pass(tmp_path, model_type):
    folder = architectures.save(tmp_path, model_type)
    for settings in ({"kv_layout": "vectorized_5d"}, {"attention_backend": "torch"}):
        assert largest_error(Loaded(folder, **settings), folder) < 1e-3


def test_a_multimodal_checkpoint_is_served_without_its_vision_tower(tmp_path):
    folder = architectures.save(tmp_path, "mistral3", "Mistral3ForConditionalGeneration")
    loaded = Loaded(folder)
    assert loaded.spec.unused_modules == ("model.vision_tower",)
    assert largest_error(loaded, folder) < 1e-3


def test_a_type_that_transformers_has_adopted_is_served_under_its_published_name(tmp_path):
    saved = architectures.save(tmp_path / "saved", "exaone")
    published = {"architectures": ["ExaoneForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}}
    folder = edit_config(saved, tmp_path / "published", lambda config: config.update(published))
    assert largest_error(Loaded(folder), saved) < 1e-3


def test_gemma_3_has_the_limits_that_its_published_config_leaves_out():
    published = {"text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}
    defaults = transformers.Gemma3TextConfig()
    limits = limits_of(published)
    assert limits.vocab_size == defaults.vocab_size
    assert limits.context_length == defaults.max_position_embeddings


def test_prompt_logprobs_are_those_of_the_capped_logits(gemma):
    loaded = Loaded(gemma)
    span = TokenSpan(0, len(TOKENS), loaded.page_table(range(3)))
    sequence = SequenceInput(span, TOKENS, SamplingParams(), 0, 0, num_scores=0)
    (output,) = ModelRunner(loaded.model, loaded.kv_memory).run(ModelInput([sequence]))
    exact = PlainReference(gemma).logits(TOKENS).log_softmax(1)
    expected = [float(exact[at, token]) for at, token in enumerate(TOKENS[1:])]
    assert [token.logprob for token in output.scores] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("architecture", sorted(SHARED_ARCHITECTURES))
def test_both_back_ends_cache_the_same_values_where_they_may_pair(tmp_path, architecture):
    model_type = getattr(transformers, architecture).config_class.model_type
    folder = architectures.save(tmp_path, model_type)
    native = Loaded(folder)
    other = Loaded(folder, model_impl="transformers")
    assert (native.geometry, native.spec.kv_form) == (other.geometry, other.spec.kv_form)
    torch.testing.assert_close(
        *(each.logits([TOKENS], [40]) for each in (native, other)), atol=1e-3, rtol=0
    )
    for regions in zip(native.kv_memory.regions, other.kv_memory.regions, strict=True):
        torch.testing.assert_close(*(x.view(torch.float32) for x in regions), atol=1e-3, rtol=0)


def test_any_other_model_pairs_only_within_one_release_of_transformers(gemma, checkpoint):
    release = ".".join(transformers.__version__.split(".")[:2])
    for folder in (gemma, checkpoint("deepseek")):
        assert fetch(folder, model_impl="transformers")[1].kv_form == f"transformers-{release}"


@pytest.mark.parametrize(
    ("settings", "share_of_bytes", "max_error"),
    [
        ({"weight_dtype": "int8"}, 0.7, 0.1),
        ({"weight_dtype": "int4", "activation_dtype": "int8"}, 0.6, 0.7),
        ({"dtype": "bfloat16"}, 1.001, 0.1),
        ({"dtype": "bfloat16", "attention_backend": "torch"}, 1, 0.1),
    ],
)
def test_a_narrower_type_takes_effect_and_stays_close(gemma, settings, share_of_bytes, max_error):
    wide = Loaded(gemma)
    narrow = Loaded(gemma, **settings)
    error = (wide.logits([TOKENS], [40]) - narrow.logits([TOKENS], [40])).abs().mean()
    assert 1e-3 < error < max_error
    assert narrow.kernels.weight_bytes < share_of_bytes * wide.kernels.weight_bytes


def test_an_fp8_checkpoint_matches_the_weights_that_it_stands_for(tmp_path, monkeypatch):
    monkeypatch.setattr(quantise, "BLOCK", (32, 32))  # transformers takes only whole blocks.
    source = architectures.save(tmp_path / "source", "minimax_m2", intermediate_size=32)
    quantised, floats = quantise.save(source, tmp_path, "fp8-blocks")
    stated = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    loaded = Loaded(quantised, json_model_override_args=json.dumps(stated))
    expected = PlainReference(floats).logits(TOKENS)[-1:]
    assert (loaded.logits([TOKENS], [40]) - expected).abs().mean() < 0.02  # They are in bfloat16.
    assert "has no quantization_config" in refusal(
        quantised, json_model_override_args='{"quantization_config": null}'
    )


def test_an_mxfp4_checkpoint_matches_the_weights_that_it_stands_for(tmp_path):
    source = architectures.save(tmp_path / "source", "gpt_oss")
    stored = load_file(source / "model.safetensors")
    exact = dict(stored)
    values = torch.tensor([quantise.e2m1(code) for code in range(16)])
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -3, codes.shape[:3])
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        stored[f"{name}_scales"] = (exponents + 127).byte()
        exact[name] = (values[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    stated = {"quantization_config": {"quant_method": "mxfp4"}}
    quantised = edit_config(source, tmp_path / "mxfp4", lambda config: config.update(stated))
    save_file(stored, quantised / "model.safetensors", {"format": "pt"})
    save_file(exact, source / "model.safetensors", {"format": "pt"})
    assert largest_error(Loaded(quantised), source) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "changes", "reason", "names_vllm"),
    [
        ("lfm2", {}, "it has conv layers", False),
        ("qwen3_next", {}, "it has linear_attention layers", True),
        ("llama4_text", {}, "it has chunked_attention layers", False),
        ("llama4_text", {"layer_types": ["full_attention"] * 4}, "place in the batch", False),
        ("bloom", {}, "doesn't use transformers' attention interface", True),
        ("xglm", {}, "doesn't use transformers' attention interface", False),
        ("falcon", {"alibi": True}, "attention", True),
        ("bert", {"is_decoder": False}, "looks at later tokens", False),
        ("doge", {}, "doesn't run on pdmesh's attention", False),
        ("phi3", {"rope_parameters": LONGROPE}, "set --context-length to at most 16", True),
    ],
)
def test_what_paged_attention_would_get_wrong_is_refused_from_the_config_alone(
    tmp_path, model_type, changes, reason, names_vllm
):
    config = architectures.tiny_config(model_type, **changes)
    config.architectures = [architectures.CAUSAL_TYPES[model_type]]
    config.save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").touch()
    message = refusal(tmp_path)
    assert reason in message
    assert ("engine=vllm" in message) is names_vllm


def test_rope_that_depends_on_length_is_served_where_its_frequencies_are_fixed(tmp_path):
    folder = architectures.save(tmp_path / "a", "phi3", rope_parameters=LONGROPE)
    loaded = Loaded(folder, context_length=16)
    assert loaded.spec.context_length == 16
    expected = PlainReference(folder).logits(TOKENS[:16])[[8, 15]]
    torch.testing.assert_close(loaded.logits([TOKENS], [9, 16]), expected, atol=1e-3, rtol=0)
    dynamic = {"rope_type": "dynamic", "factor": 4.0}
    folder = architectures.save(tmp_path / "b", "olmo2", rope_parameters=dynamic)
    assert fetch(folder)[1].context_length == architectures.CONTEXT_LENGTH


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"weight_dtype": "int8"}])
def test_a_model_that_ignores_its_positions_fails_the_check_at_any_precision(tmp_path, settings):
    folder = architectures.save(tmp_path, "plbart")
    fetch(folder)
    assert "its own plain forward pass, and may differ by 0.001" in refusal(folder, **settings)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architectures": ["Gemma2ForSequenceClassification"]}, "doesn't generate text"),
        ({"architectures": ["MyGemmaForCausalLM"]}, "which neither pdmesh nor transformers"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised by awq"),
        ({"intermediate_size": 80}, "is (64, 96), and config.json calls for (64, 80)"),
        ({"tie_word_embeddings": False}, "no tensor for lm_head.weight"),
        ({"hidden_size": "wide"}, "transformers refuses its config.json"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(gemma, tmp_path, change, reason):
    assert reason in refusal(edit_config(gemma, tmp_path, lambda config: config.update(change)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_no_longer_maps_its_checkpoint(gemma, tmp_path, dtype):
    loaded = Loaded(edit_config(gemma, tmp_path, lambda _: None), dtype=dtype)
    gc.collect()
    assert not [each for each in psutil.Process().memory_maps() if str(tmp_path) in each.path]
    assert loaded.logits([TOKENS], [40]).isfinite().all()


def test_weights_that_are_not_finite_are_refused(gemma, tmp_path):
    folder = edit_config(gemma, tmp_path, lambda _: None)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert "aren't finite" in refusal(folder)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tensor_parallel_size": 2}, "no tensor or expert parallelism; remove tensor_parallel"),
        ({"speculative_algorithm": "nextn"}, "no MTP head; set speculative_algorithm to ngram"),
        ({"model_impl": "native"}, "may serve it, with --set workers.model_impl=transformers"),
    ],
)
def test_a_setting_that_the_back_end_lacks_is_refused(gemma, settings, reason):
    assert reason in refusal(gemma, **settings)


def test_neither_a_checkpoints_code_nor_the_hubs_is_run(gemma, tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    asks_for_code = {
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "attn_implementation": "kernels-community/flash-attn2",
        "_attn_implementation_internal": "kernels-community/flash-attn2",
    }
    folder = edit_config(gemma, tmp_path, lambda config: config.update(asks_for_code))
    (folder / "own.py").write_text("raise SystemExit('the code ran')")
    program = f"""
import sys
from collections import Counter
from pdmesh.config.settings import DecodeSettings
from pdmesh.engine.build import choose_kernels
from pdmesh.layers.parallel import Parallel
from pdmesh.models import loader, select
settings = DecodeSettings(model={str(folder)!r})
loader.load_model(*select.fetch(settings), *choose_kernels(settings, 0, Counter()), Parallel(), 64)
print([name for name, module in sys.modules.items() if module and name.startswith("kernels")])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr
    own_type = json.dumps({"architectures": ["OwnForCausalLM"], "model_type": "own"})
    assert "never runs a checkpoint's code" in refusal(folder, json_model_override_args=own_type)


def test_only_an_mlp_that_does_nothing_more_is_fused():
    class Mlp(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(4, 4) for _ in range(3))
            self.act_fn = activation

        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    class Clamped(Mlp):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=1e4))

    found = map(patterns.is_gated_mlp, [Mlp(nn.SiLU()), Mlp(nn.GELU()), Clamped(nn.SiLU())])
    assert list(found) == [True, False, False]
