"""Tiny random checkpoints of the large families, under their published names and keys.

transformers saves no multi-token-prediction head. So each MTP layer here is a one-layer
transformers model with its tensors renamed, and that model is also the layer's reference.
"""

import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

WINDOW = 21
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 512,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
EMBEDDING_GAIN = 128


@dataclass(frozen=True)
class MtpNames:
    """The prefixes of an MTP layer's tensors."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


QWEN_MTP_NAMES = (
    MtpNames(
        "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    ),
)


def _mtp_names_within(layer, final_norm):
    around = ("enorm", "hnorm", "eh_proj", final_norm)
    return MtpNames(layer, *(f"{layer}.{name}" for name in around))


@dataclass(frozen=True)
class Family:
    name: str
    config: dict
    mtp_config: dict = field(default_factory=dict)
    mtp_names: tuple[MtpNames, ...] = ()

    @property
    def is_qwen3_5(self):
        return self.name.startswith("Qwen3_5")

    @property
    def norm_offset(self):
        return 1.0 if self.is_qwen3_5 else 0.0

    def build(self, seed, **changes):
        config_name = f"{self.name}TextConfig" if self.is_qwen3_5 else f"{self.name}Config"
        torch.manual_seed(seed)
        config = getattr(transformers, config_name)(**tiny.SHAPE | self.config | changes)
        model = getattr(transformers, f"{self.name}ForCausalLM")(config)
        for name, tensor in model.state_dict().items():
            tensor.copy_(torch.normal(self._mean(name), self._std(name), tensor.shape).bfloat16())
        return model.eval()

    def build_mtp_model(self, index, **changes):
        return self.build(1 + index, **changes | self.mtp_config | {"num_hidden_layers": 1})

    def _mean(self, tensor_name):
        if "A_log" in tensor_name:
            return -3.0  # With a faster decay, a state would forget before it could be found wrong.
        if "linear_attn.norm" in tensor_name:
            return 1.0
        return 1.0 - self.norm_offset if "norm" in tensor_name else 0.0

    def _std(self, tensor_name):
        """Sinks, and values behind an output gate, must be large to affect the tokens."""
        is_gated_value = self.is_qwen3_5 and "v_proj" in tensor_name
        return 1.0 if "sinks" in tensor_name or is_gated_value else 0.2


FAMILIES = {
    "qwen3_5": Family("Qwen3_5", HYBRID, {"layer_types": ["full_attention"]}, QWEN_MTP_NAMES),
    "qwen3_5_moe": Family(
        "Qwen3_5Moe",
        HYBRID | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48},
        {"layer_types": ["full_attention"]},
        QWEN_MTP_NAMES,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe", EXPERTS | {"num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [1]}
    ),
    "mimo": Family(
        "MiMoV2Flash",
        EXPERTS
        | {"n_routed_experts": 8, "head_dim": 48, "v_head_dim": 32, "sliding_window": WINDOW},
        {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
        tuple(_mtp_names_within(f"model.mtp.layers.{i}", "final_layernorm") for i in range(3)),
    ),
    "deepseek": Family(
        "DeepseekV3",
        EXPERTS
        | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | {"q_lora_rank": 48, "kv_lora_rank": 32, "num_key_value_heads": 4, "rope_parameters": YARN}
        | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 20},
        {"first_k_dense_replace": 0},
        (_mtp_names_within("model.layers.3", "shared_head.norm"),),
    ),
    "granite_moe": Family(
        "GraniteMoe",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32}
        | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
        | {"residual_multiplier": 0.6, "logits_scaling": 1.5},
    ),
}


def _tensors(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = load_file(Path(folder, "model.safetensors"))
    return {name.replace("language_model.", ""): x.clone() for name, x in tensors.items()}


def _mtp_tensors(family, index, changes):
    names = family.mtp_names[index]
    saved = _tensors(family.build_mtp_model(index, **changes))
    width = tiny.SHAPE["hidden_size"]
    embedding_norm, hidden_norm = torch.normal(1 - family.norm_offset, 0.2, (2, width))
    tensors = {
        f"{names.embedding_norm}.weight": embedding_norm,
        f"{names.hidden_norm}.weight": hidden_norm,
        f"{names.projection}.weight": torch.normal(0, 0.2, (width, 2 * width)),
        f"{names.final_norm}.weight": saved["model.norm.weight"],
    }
    for name, tensor in saved.items():
        if family.name == "MiMoV2Flash":
            name = name.replace("post_attention_layernorm", "pre_mlp_layernorm")
        if name.startswith("model.layers.0."):
            tensors[name.replace("model.layers.0", names.layer)] = tensor
    return tensors


def _make_predictable(family, tensors):
    """Lets a token nearly decide the next, and has the MTP head apply that same rule."""
    width = tiny.SHAPE["hidden_size"]
    tensors["model.embed_tokens.weight"] *= EMBEDDING_GAIN
    for names in family.mtp_names:
        tensors[f"{names.embedding_norm}.weight"] = torch.full([width], 1 - family.norm_offset)
        tensors[f"{names.projection}.weight"] = torch.eye(width, 2 * width) * EMBEDDING_GAIN
        tensors[f"{names.final_norm}.weight"] = tensors["model.norm.weight"]


def publish_mimo_keys(config):
    """Rewrites, in place, the keys that transformers saves as those of the published config."""
    ropes = config.pop("rope_parameters")
    config["rope_theta"] = ropes["full_attention"]["rope_theta"]
    config["swa_rope_theta"] = ropes["sliding_attention"]["rope_theta"]
    config["partial_rotary_factor"] = ropes["full_attention"]["partial_rotary_factor"]
    config["hybrid_layer_pattern"] = [int("sliding" in kind) for kind in config.pop("layer_types")]
    config["moe_layer_freq"] = [int(kind == "sparse") for kind in config.pop("mlp_layer_types")]
    config["layernorm_epsilon"] = config.pop("rms_norm_eps")
    config["sliding_window_size"] = config["sliding_window"] = config["sliding_window"] - 1
    config["swa_num_key_value_heads"] = 2 * config["num_key_value_heads"]
    config |= {"routed_scaling_factor": None, "n_shared_experts": None}


def _as_multimodal(folder, model, tensors):
    """Adds a vision tower, as Qwen3.5 is published, and returns all the tensors."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3_5Config(text_config=model.config.to_dict(), vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    renamed = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    return load_file(folder / "model.safetensors") | renamed


def save(folder, name, predictable=False, **changes):
    """Saves a checkpoint. In a `predictable` one, most draft tokens are accepted."""
    family = FAMILIES[name]
    model = family.build(0, **changes)
    model.save_pretrained(folder)
    tensors = _tensors(model)
    for index in range(len(family.mtp_names)):
        tensors |= _mtp_tensors(family, index, changes)
    if predictable:
        _make_predictable(family, tensors)
    if name == "qwen3_5":
        tensors = _as_multimodal(folder, model, tensors)
    if name == "mimo" and not changes:  # transformers would take its defaults for these keys.
        config = json.loads((folder / "config.json").read_text())
        publish_mimo_keys(config)
        (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: x.to(torch.bfloat16, copy=True) for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tiny.save_tokenizer(folder)
    return folder


def _last_hidden_states(model, **inputs):
    """Returns them as they are before the last norm, and as they are after it."""
    before = []
    with model.norm.register_forward_pre_hook(lambda _, args: before.append(args[0][0])):
        after = model(**inputs).last_hidden_state[0]
    return before[0], after


@torch.no_grad()
def reference_drafts(folder, name, tokens, count):
    """Returns the MTP head's draft tokens after `tokens`, each computed with no cache.

    Layer k pairs each of the model's hidden states with the token k + 1 places later.
    """
    family = FAMILIES[name]
    main = tiny.Reference(folder).model
    stored = load_file(folder / "model.safetensors")
    reads_normed = name != "mimo"
    last_layer = len(family.mtp_names) - 1

    def norm(x, norm_name):
        weight = stored[f"{norm_name}.weight"].float() + family.norm_offset
        return torch.nn.functional.rms_norm(x, weight.shape, weight, main.config.rms_norm_eps)

    tokens = list(tokens)
    before, after = _last_hidden_states(main.model, input_ids=torch.tensor([tokens[:-1]]))
    hidden = after if reads_normed else before
    for depth in range(count):
        index = min(depth, last_layer)
        names = family.mtp_names[index]
        embedded = main.get_input_embeddings().weight[tokens[1 + index :]]
        normed = [norm(embedded, names.embedding_norm), norm(hidden, names.hidden_norm)]
        inputs = torch.cat(normed, 1) @ stored[f"{names.projection}.weight"].float().T
        layer = family.build_mtp_model(index).model
        before, after = _last_hidden_states(layer, inputs_embeds=inputs[None])
        if index == last_layer:
            hidden = torch.cat([hidden, (after if reads_normed else before)[-1:]])
        tokens.append(int(main.lm_head(after[-1]).argmax()))
    return tokens[-count:]
