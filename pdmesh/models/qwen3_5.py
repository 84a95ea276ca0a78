"""Qwen3.5, dense or MoE: gated delta nets, with gated attention in every few layers."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from pdmesh.kv.geometry import KvDtype
from pdmesh.layers.specs import DeltaSpec, LayerSpec, MlpSpec, MoeSpec
from pdmesh.models.config import DecoderConfig
from pdmesh.models.qwen import qwen3_attention_features
from pdmesh.models.spec import ModelSpec, MtpLayerSpec


class Config(DecoderConfig, frozen=True):
    has_partial_rope = True

    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: Annotated[int, Field(gt=1)] = 4
    full_attention_interval: PositiveInt = 4
    attn_output_gate: Literal[True] = True
    mamba_ssm_dtype: Literal["float32", "bfloat16", "float16"] = "float32"


class MoeConfig(Config, frozen=True):
    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: PositiveInt


def _text_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's keys, which a multimodal checkpoint has in `text_config`."""
    text = keys.get("text_config", keys)
    if not isinstance(text, dict):
        raise ValueError("text_config must be an object")
    merged = {"head_dim": 256, "partial_rotary_factor": 0.25} | text
    if "tie_word_embeddings" in keys:
        merged["tie_word_embeddings"] = keys["tie_word_embeddings"]
    return merged


def _describe(config: Config, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    attention = config.attention_spec(output_gate=True, **qwen3_attention_features(config))
    delta_net = DeltaSpec(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
        state_dtype=KvDtype(config.mamba_ssm_dtype),
    )
    is_recurrent = config.layers_of_type("linear_attention") or [
        (index + 1) % config.full_attention_interval != 0
        for index in range(config.num_hidden_layers)
    ]
    mtp_layer = MtpLayerSpec(
        LayerSpec("mtp.layers.0", attention, mlp),
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
    )
    layers = [(delta_net if recurs else attention, mlp) for recurs in is_recurrent]
    return ModelSpec.of(config, layers, mtp_layers=(mtp_layer,), norm_offset=1.0)


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = Config.model_validate(_text_keys(keys))
    return _describe(config, MlpSpec(config.intermediate_size))


def describe_moe(keys: dict[str, Any]) -> ModelSpec:
    # The model has no dense MLP, but DecoderConfig requires a size for one.
    config = MoeConfig.model_validate(_text_keys(keys) | {"intermediate_size": 1})
    experts = MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        shared_size=config.shared_expert_intermediate_size,
        shared_name="shared_expert",
        shared_gate=True,
    )
    return _describe(config, experts)
