"""Qwen2, with biases on Q, K and V, and Qwen3, which normalises Q and K instead."""

from pdmesh.models.spec import DecoderConfig, DecoderSpec


def _windows(config: DecoderConfig) -> tuple[int, ...]:
    window = (config.sliding_window or 0) if config.use_sliding_window else 0
    if config.layer_types:
        return tuple(window * (kind == "sliding_attention") for kind in config.layer_types)
    return tuple(window * (i >= config.max_window_layers) for i in range(config.num_hidden_layers))


def describe_qwen2(config: DecoderConfig) -> DecoderSpec:
    return DecoderSpec(config, _windows(config), qkv_bias=True)


def describe_qwen3(config: DecoderConfig) -> DecoderSpec:
    return DecoderSpec(
        config.model_copy(update={"head_dim": config.head_dim or 128}),
        _windows(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=True,
    )
