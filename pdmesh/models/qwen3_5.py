"""Qwen3.5, dense or MoE: gated delta nets, with gated attention in every few layers."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from pdmesh.kv.geometry import KvDtype
from pdmesh.models.config import DecoderConfig
from pdmesh.models.qwen import qwen3_attention
from pdmesh.models.spec import (
    AttentionSpec,
    DeltaSpec,
    HeadSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
)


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
    """A multimodal checkpoint keeps its language model's keys apart."""
    text = keys.get("text_config", keys)
    if not isinstance(text, dict):
        raise ValueError("text_config must be an object")
    tied = {key: keys[key] for key in keys.keys() & {"tie_word_embeddings"}}
    return {"head_dim": 256, "partial_rotary_factor": 0.25} | text | tied


def _describe(config: Config, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
    attention = AttentionSpec.of(config, output_gate=True, **qwen3_attention(config))
    delta = DeltaSpec(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        KvDtype(config.mamba_ssm_dtype),
    )
    recurs = config.layers_of_type("linear_attention") or [
        bool((i + 1) % config.full_attention_interval) for i in range(config.num_hidden_layers)
    ]
    head = HeadSpec(
        LayerSpec("mtp.layers.0", attention, mlp),
        *(f"mtp.{x}" for x in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")),
    )
    return ModelSpec.of(
        config, [(delta if r else attention, mlp) for r in recurs], head=head, norm_offset=1.0
    )


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = Config.model_validate(_text_keys(keys))
    return _describe(config, MlpSpec(config.intermediate_size))


def describe_moe(keys: dict[str, Any]) -> ModelSpec:
    config = MoeConfig.model_validate(_text_keys(keys) | {"intermediate_size": 1})  # It has none.
    experts = MoeSpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        shared_size=config.shared_expert_intermediate_size,
        shared_name="shared_expert",
        shared_gate=True,
    )
    return _describe(config, experts)
