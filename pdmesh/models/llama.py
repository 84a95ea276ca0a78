"""Llama: full attention, with optional biases."""

from pdmesh.models.spec import DecoderConfig, DecoderSpec


def describe(config: DecoderConfig) -> DecoderSpec:
    return DecoderSpec(
        config,
        windows=(0,) * config.num_hidden_layers,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
