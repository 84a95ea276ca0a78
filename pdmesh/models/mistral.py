"""Mistral: no biases, and one optional sliding window for every layer."""

from pdmesh.models.spec import DecoderConfig, DecoderSpec


def describe(config: DecoderConfig) -> DecoderSpec:
    if "full_attention" in (config.layer_types or []) and config.sliding_window:
        raise ValueError("layer_types mixes window and full layers, which Mistral doesn't")
    return DecoderSpec(config, windows=(config.sliding_window or 0,) * config.num_hidden_layers)
