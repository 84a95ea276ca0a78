"""Llama: full attention, with optional biases."""

from typing import Any

from pdmesh.layers.specs import MlpSpec
from pdmesh.models.config import DecoderConfig
from pdmesh.models.spec import ModelSpec


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = DecoderConfig.model_validate(keys)
    bias = config.attention_bias
    attention = config.attention_spec(qkv_bias=bias, output_bias=bias)
    mlp = MlpSpec(config.intermediate_size, config.mlp_bias)
    return ModelSpec.of(config, [(attention, mlp)] * config.num_hidden_layers)
