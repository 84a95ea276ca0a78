"""Mistral: no biases, and one optional sliding window for every layer."""

from typing import Any

from pdmesh.models.config import DecoderConfig
from pdmesh.models.spec import AttentionSpec, MlpSpec, ModelSpec


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = DecoderConfig.model_validate(keys)
    if config.sliding_window and not all(config.layers_of_type("sliding_attention") or []):
        raise ValueError("layer_types mixes window and full layers, which Mistral doesn't")
    layer = (
        AttentionSpec.of(config, window=config.sliding_window or 0),
        MlpSpec(config.intermediate_size),
    )
    return ModelSpec.of(config, [layer] * config.num_hidden_layers)
