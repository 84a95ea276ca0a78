"""Tiny random checkpoints of the large families, under their published names and keys.

transformers saves no multi-token-prediction head. Each is a one-layer model of transformers',
renamed, which is then also its reference.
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
QWEN_HEAD = "mtp.layers.0", "mtp.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]


@dataclass(frozen=True)
class Family:
    name: str
    config: dict
    head_config: dict = field(default_factory=dict)
    head_names: tuple = ()
    """Its layer's prefix; and the prefix and names of its three norms and projection."""

    @property
    def norm_offset(self):
        return float(self.name.startswith("Qwen3_5"))

    def build(self, seed, **changes):
        kind = getattr(transformers, self.name + "Text" * bool(self.norm_offset) + "Config")
        torch.manual_seed(seed)
        model = getattr(transformers, f"{self.name}ForCausalLM")(
            kind(**tiny.SHAPE | self.config | changes)
        )
        for name, tensor in model.state_dict().items():
            is_offset = self.norm_offset and "linear_attn.norm" not in name
            # A slow decay, or a state would forget before it could be found wrong.
            mean = -3.0 if "A_log" in name else float("norm" in name and not is_offset)
            is_loud = "sinks" in name or (self.norm_offset and "v_proj" in name)  # Behind a gate.
            tensor.copy_(torch.normal(mean, 1.0 if is_loud else 0.2, tensor.shape).bfloat16())
        return model.eval()

    def head_model(self):
        return self.build(1, num_hidden_layers=1, **self.head_config)


FAMILIES = {
    "qwen3_5": Family("Qwen3_5", HYBRID, {"layer_types": ["full_attention"]}, QWEN_HEAD),
    "qwen3_5_moe": Family(
        "Qwen3_5Moe",
        HYBRID | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48},
        {"layer_types": ["full_attention"]},
        QWEN_HEAD,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe", EXPERTS | {"num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [1]}
    ),
    "mimo": Family(
        "MiMoV2Flash",
        EXPERTS
        | {"n_routed_experts": 8, "head_dim": 48, "v_head_dim": 32, "sliding_window": WINDOW},
        {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
        (
            "model.mtp.layers.0",
            "model.mtp.layers.0.",
            ["enorm", "hnorm", "eh_proj", "final_layernorm"],
        ),
    ),
    "deepseek": Family(
        "DeepseekV3",
        EXPERTS
        | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | {"q_lora_rank": 48, "kv_lora_rank": 32, "num_key_value_heads": 4, "rope_parameters": YARN}
        | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 20},
        {"first_k_dense_replace": 0},
        ("model.layers.3", "model.layers.3.", ["enorm", "hnorm", "eh_proj", "shared_head.norm"]),
    ),
}


def _tensors(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tensors = load_file(Path(folder, "model.safetensors"))
    return {name.replace("language_model.", ""): x.clone() for name, x in tensors.items()}


def _head_tensors(family):
    layer, prefix, names = family.head_names
    saved, width = _tensors(family.head_model()), tiny.SHAPE["hidden_size"]
    norms = torch.normal(1 - family.norm_offset, 0.2, (2, width))
    around = *norms, torch.normal(0, 0.2, (width, 2 * width)), saved["model.norm.weight"]
    tensors = {f"{prefix}{name}.weight": x for name, x in zip(names, around, strict=True)}
    for name, tensor in saved.items():
        if family.name == "MiMoV2Flash":
            name = name.replace("post_attention_layernorm", "pre_mlp_layernorm")
        if name.startswith("model.layers.0."):
            tensors[name.replace("model.layers.0", layer)] = tensor
    return tensors


def _make_guessable(family, tensors):
    """Lets a token nearly decide the next, and has the head apply that same rule."""
    _, prefix, (embedding_norm, _, projection, final_norm) = family.head_names
    width = tiny.SHAPE["hidden_size"]
    tensors["model.embed_tokens.weight"] *= 128
    tensors[f"{prefix}{embedding_norm}.weight"] = torch.full([width], 1 - family.norm_offset)
    tensors[f"{prefix}{projection}.weight"] = torch.eye(width, 2 * width) * 128
    tensors[f"{prefix}{final_norm}.weight"] = tensors["model.norm.weight"]


def publish_mimo_keys(config):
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
    """With a vision tower, as Qwen3.5 is published."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3_5Config(text_config=model.config.to_dict(), vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    renamed = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    return load_file(folder / "model.safetensors") | renamed


def save(folder, name, guessable=False, **changes):
    family = FAMILIES[name]
    model = family.build(0, **changes)
    model.save_pretrained(folder)
    tensors = _tensors(model) | (_head_tensors(family) if family.head_names else {})
    if guessable:
        _make_guessable(family, tensors)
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


@torch.no_grad()
def reference_drafts(folder, name, tokens, count):
    """What the head guesses after `tokens`, each time over the whole sequence and with no cache."""
    family, main = FAMILIES[name], tiny.Reference(folder).model
    head, stored = family.head_model().model, load_file(folder / "model.safetensors")
    _, prefix, names = family.head_names
    *norms, projection = (stored[f"{prefix}{name}.weight"].float() for name in names[:3])
    hidden, tokens = main.model(torch.tensor([tokens[:-1]])).last_hidden_state[0], list(tokens)
    for _ in range(count):
        both = [
            torch.nn.functional.rms_norm(
                x, [64], weight + family.norm_offset, main.config.rms_norm_eps
            )
            for x, weight in zip(
                (main.model.embed_tokens.weight[tokens[1:]], hidden), norms, strict=True
            )
        ]
        last = head(inputs_embeds=(torch.cat(both, 1) @ projection.T)[None]).last_hidden_state[
            0, -1:
        ]
        hidden = torch.cat([hidden, last])
        tokens.append(int(main.lm_head(last).argmax()))
    return tokens[-count:]
