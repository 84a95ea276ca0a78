"""Qwen2, with biases on Q, K and V; Qwen3, which normalises Q and K instead; and Qwen3-MoE."""

from typing import Any

from pydantic import AliasChoices, Field, PositiveInt

from pdmesh.models.config import DecoderConfig
from pdmesh.models.spec import AttentionSpec, MlpSpec, ModelSpec, MoeSpec


class MoeConfig(DecoderConfig, frozen=True):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None


def _window(config: DecoderConfig) -> int:
    return (config.sliding_window or 0) if config.use_sliding_window else 0


def _dense(config: DecoderConfig, **attention: bool) -> ModelSpec:
    slides = config.layers_of_type("sliding_attention") or [
        index >= config.max_window_layers for index in range(config.num_hidden_layers)
    ]
    mixers = (AttentionSpec.of(config, window=_window(config) * s, **attention) for s in slides)
    return ModelSpec.of(config, [(mixer, MlpSpec(config.intermediate_size)) for mixer in mixers])


def qwen3_attention(config: DecoderConfig) -> dict[str, bool]:
    return {
        "qkv_bias": config.attention_bias,
        "output_bias": config.attention_bias,
        "qk_norm": True,
    }


def describe_qwen2(keys: dict[str, Any]) -> ModelSpec:
    return _dense(DecoderConfig.model_validate(keys), qkv_bias=True)


def describe_qwen3(keys: dict[str, Any]) -> ModelSpec:
    config = DecoderConfig.model_validate({"head_dim": 128} | keys)
    return _dense(config, **qwen3_attention(config))


def describe_qwen3_moe(keys: dict[str, Any]) -> ModelSpec:
    config = MoeConfig.model_validate(keys)
    attention = AttentionSpec.of(config, window=_window(config), **qwen3_attention(config))
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size

    def mlp(index: int) -> MlpSpec | MoeSpec:
        if index in (config.mlp_only_layers or []) or (index + 1) % config.decoder_sparse_step:
            return MlpSpec(config.intermediate_size)
        return MoeSpec(*sizes, config.norm_topk_prob)

    return ModelSpec.of(config, [(attention, mlp(i)) for i in range(config.num_hidden_layers)])
