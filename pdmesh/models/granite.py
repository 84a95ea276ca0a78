"""Granite MoE: Llama's attention, experts in every layer, and a multiplier on most things."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from pdmesh.layers.specs import LayerSpec, MoeSpec
from pdmesh.models.config import DecoderConfig
from pdmesh.models.spec import ModelSpec


class MoeConfig(DecoderConfig, frozen=True):
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def describe_moe(keys: dict[str, Any]) -> ModelSpec:
    config = MoeConfig.model_validate(keys)
    attention = config.attention_spec(
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        score_scale=config.attention_multiplier,
        output_scale=config.residual_multiplier,
    )
    experts = MoeSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        scale=config.residual_multiplier,
        router_name="router.layer",
        stacked_names=("input_linear.weight", "output_linear.weight"),
    )
    layers = tuple(
        LayerSpec(f"model.layers.{index}", attention, experts, mlp_name="block_sparse_moe")
        for index in range(config.num_hidden_layers)
    )
    return ModelSpec(
        config,
        layers,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
