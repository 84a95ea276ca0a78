"""Qwen2, with biases on Q, K and V; Qwen3, which normalises Q and K instead; and Qwen3-MoE."""

from typing import Any

from pydantic import AliasChoices, Field, PositiveInt

from pdmesh.layers.specs import MlpSpec, MoeSpec
from pdmesh.models.config import DecoderConfig
from pdmesh.models.spec import ModelSpec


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


def _describe_dense(config: DecoderConfig, **attention_features: bool) -> ModelSpec:
    is_sliding = config.layers_of_type("sliding_attention") or [
        index >= config.max_window_layers for index in range(config.num_hidden_layers)
    ]
    full = config.attention_spec(**attention_features)
    sliding = config.attention_spec(window=_window(config), **attention_features)
    mlp = MlpSpec(config.intermediate_size)
    return ModelSpec.of(config, [(sliding if slides else full, mlp) for slides in is_sliding])


def qwen3_attention_features(config: DecoderConfig) -> dict[str, bool]:
    return {
        "qkv_bias": config.attention_bias,
        "output_bias": config.attention_bias,
        "qk_norm": True,
    }


def describe_qwen2(keys: dict[str, Any]) -> ModelSpec:
    return _describe_dense(DecoderConfig.model_validate(keys), qkv_bias=True)


def describe_qwen3(keys: dict[str, Any]) -> ModelSpec:
    config = DecoderConfig.model_validate({"head_dim": 128} | keys)
    return _describe_dense(config, **qwen3_attention_features(config))


def _mlp(config: MoeConfig, layer_index: int) -> MlpSpec | MoeSpec:
    is_sparse_step = (layer_index + 1) % config.decoder_sparse_step == 0
    if layer_index in (config.mlp_only_layers or []) or not is_sparse_step:
        return MlpSpec(config.intermediate_size)
    return MoeSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        normalise=config.norm_topk_prob,
    )


def describe_qwen3_moe(keys: dict[str, Any]) -> ModelSpec:
    config = MoeConfig.model_validate(keys)
    attention = config.attention_spec(window=_window(config), **qwen3_attention_features(config))
    layers = [(attention, _mlp(config, index)) for index in range(config.num_hidden_layers)]
    return ModelSpec.of(config, layers)
