"""Mistral: no biases, and one optional sliding window for every layer."""

from typing import Any

from pdmesh.layers.specs import MlpSpec
from pdmesh.models.config import DecoderConfig
from pdmesh.models.spec import ModelSpec


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = DecoderConfig.model_validate(keys)
    if config.sliding_window and not all(config.layers_of_type("sliding_attention") or []):
        raise ValueError("layer_types mixes window and full layers, which Mistral doesn't")
    attention = config.attention_spec(window=config.sliding_window or 0)
    mlp = MlpSpec(config.intermediate_size)
    return ModelSpec.of(config, [(attention, mlp)] * config.num_hidden_layers)
