"""A tiny random checkpoint of any model type in transformers, shrunk from its default config."""

import copy
import json

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import tiny

CAUSAL_TYPES = dict(sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()))
"""The name of each type's causal language model."""
NEEDS_ANOTHER_PACKAGE = {"gemma3n"}
"""Its vision tower needs timm, so only its config is saved."""
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
NUM_LAYERS = 4
REACH = 16
"""Windows, chunks and every other length at which a model changes its ways are this long."""
CONTEXT_LENGTH = 256
SOFT_CAP = 3.0

_SIZES = [
    (tiny.VOCAB_SIZE, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (tiny.VOCAB_SIZE, "decoder_vocab_size"),
    (64, "hidden_size d_model n_embd embed_dim emb_dim embedding_dim embedding_size dim"),
    (64, "word_embed_proj_dim lru_width attention_hidden_size projection_dim hidden_size_global"),
    (64, "adapter_in_dim adapter_out_dim adapter_input_size adapter_output_size"),
    (96, "intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size decoder_ffn_dim"),
    (96, "encoder_ffn_dim dense_intermediate_size intermediate_size_mlp mlp_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank"),
    (NUM_LAYERS, "num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers"),
    (NUM_LAYERS, "encoder_layers num_decoder_layers num_encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads"),
    (16, "head_dim v_head_dim kv_channels d_head hidden_size_per_layer_input"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_key_value_heads kv_n_heads num_experts_per_tok moe_k moe_topk moe_top_k n_group"),
    (2, "sliding_window_pattern max_window_layers"),
    (1, "topk_group first_k_dense_replace n_shared_experts"),
    (REACH, "sliding_window sliding_window_size window_size attention_window_size local_attention"),
    (REACH, "attention_chunk_size index_topk floor_scale keep_window_size"),
    (REACH, "original_max_position_embeddings"),
    (CONTEXT_LENGTH, "max_position_embeddings n_positions max_seq_len max_target_positions"),
]
SIZES = {key: size for size, keys in _SIZES for key in keys.split()}
LATENT = {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
FILLED_IF_UNSET = {"num_experts_per_tok", "n_routed_experts", "n_shared_experts", "sliding_window"}
HEADS = {"head_dim": 16, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
ASSISTANT |= {"num_kv_shared_layers": NUM_LAYERS, "use_double_wide_mlp": False}
DOTS3 = {"head_dim": 16}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": REACH, "indexer_compress_ratio": 4}
CHANGES = {
    "bailing_hybrid": {"num_expert_group": 2, "num_experts_per_token": 2},
    "bamba": MAMBA,
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4}
            | {"mrope_section": [2, 2, 4]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": [96] * NUM_LAYERS},
    "dots3_note": {"text_config": DOTS3},
    "dots3_note_text": DOTS3,
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 2]],
        "attention_layers": ["global", "local"] * 2,
    },
    "granitemoehybrid": MAMBA,
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS,
    "kolibri1_1": {"index_layers": [1, 3], "index_num_heads": 1, "kv_source_layers": [0, 1, 2, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2, "chunk_size": 16},
    "ministral": HEADS,
    "nemotron": HEADS,
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32}
    | {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 16}
    | {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3], "num_query_groups": 4},
    "zaya": {"num_experts_per_tok": 1},
}
"""What these types need beside the common sizes, so that transformers builds and runs them."""


def _shrunk(keys):
    """Returns a config's keys with every size made small."""
    num_layers = keys.get("num_hidden_layers")
    small = {}
    for key, value in keys.items():
        key = str(key)
        if key == "per_layer_config" and value:
            value = {str(layer): _shrunk(next(iter(value.values()))) for layer in (1, 3)}
        elif isinstance(value, dict):
            value = _shrunk(value)
        elif key in SIZES and ((type(value) is int and value > 0) or key in FILLED_IF_UNSET):
            value = SIZES[key]
        elif key.endswith("softcapping") and value:
            value = SOFT_CAP
        elif isinstance(value, list) and len(value) == num_layers:
            value = _few_layers(value)
        elif key.endswith(("_token_id", "_token_index")) and value is not None:
            is_small = isinstance(value, int) and value < tiny.VOCAB_SIZE
            value = value if is_small else tiny.VOCAB_SIZE - 1 - len(small) % 20
        small[key] = value
    if keys.get("kv_lora_rank"):
        small |= {key: value for key, value in LATENT.items() if key in keys}
    for switch in ("is_decoder", "use_sliding_window"):
        if switch in keys:
            small[switch] = True
    return small


def _few_layers(by_layer):
    """Keeps each kind of layer that the list has."""
    kinds = list({str(each): each for each in by_layer}.values())
    return (kinds * NUM_LAYERS)[:NUM_LAYERS]


def _merged(keys, changes):
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(keys.get(key), dict)
        keys[key] = _merged(keys[key], value) if is_nested else value
    return keys


def tiny_config(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    if model_type in ASSISTANTS:  # Their default configs contradict themselves.
        text = tiny_config(ASSISTANTS[model_type]).to_dict() | ASSISTANT
        return config_class(text_config=text, backbone_hidden_size=64, num_centroids=4)
    keys = _merged(_shrunk(config_class().to_dict()), copy.deepcopy(CHANGES.get(model_type, {})))
    config = config_class.from_dict(_merged(keys, changes))
    return config.decoder if model_type.startswith("musicgen") else config


def save(folder, model_type, architecture=None, **changes):
    """Saves the type's causal language model, unless `architecture` names another class."""
    model_class = getattr(transformers, architecture or CAUSAL_TYPES[model_type])
    config = tiny_config(model_type, **changes)
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    tiny.save_tokenizer(folder)
    if model_type in NEEDS_ANOTHER_PACKAGE:
        config.architectures = [model_class.__name__]
        config.save_pretrained(folder)
        return folder
    with torch.device("meta"):
        num_weights = model_class._from_config(copy.deepcopy(config), **PLAIN).num_parameters()
    assert num_weights < 30e6, f"a size of {model_type} hasn't been shrunk"
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32, **PLAIN)
    for name, weight in model.named_parameters():
        # The weights are large enough that a wrong position, window or cap changes the logits.
        noise = torch.randn_like(weight) * 0.15
        is_gain = weight.ndim == 1 and weight.all() and not name.endswith(("bias", "sinks"))
        weight.data = (weight.data * (1 + noise) if is_gain else noise).bfloat16()
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    return folder


class PlainReference(tiny.Reference):
    """It runs the checkpoint's own class on transformers' plain attention, with no cache."""

    def __init__(self, folder):
        (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
        model_class = getattr(transformers, architecture)
        self.model = model_class.from_pretrained(
            folder, dtype=torch.float32, use_kernels=False, **PLAIN
        )

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


def largest_error(loaded, folder):
    """Compares logits, as three sequences go through chunks of prefill and then through decode."""
    sequences = [tiny.prompt_of(70, seed) for seed in range(3)]
    ends = [1, 23, 50, 67, 68, 69, 70]
    expected = PlainReference(folder).logits(sequences[0])[[end - 1 for end in ends]]
    return float((loaded.logits(sequences, ends) - expected).abs().max())
