"""MiMo-V2-Flash and V2.5: window layers with sinks, full layers, narrow values, and experts.

The published config.json and the one that transformers saves name several things differently.
"""

from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from pdmesh.layers.specs import AttentionSpec, LayerSpec, MlpSpec, RopeSpec
from pdmesh.models.config import RoutedConfig, gather_rope, stated_rope
from pdmesh.models.spec import ModelSpec, MtpLayerSpec

FULL_ATTENTION_INTERVAL = 6
"""Unless the config lists its layer types, the first layer and every sixth are full attention."""
NUM_MTP_LAYERS = 3
"""The published checkpoints have this many, and their configs don't say so."""


class Config(RoutedConfig, frozen=True):
    has_partial_rope = True

    head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 128
    rms_norm_eps: PositiveFloat = 1e-5
    layernorm_epsilon: PositiveFloat | None = None
    sliding_window: PositiveInt = 129
    sliding_window_size: PositiveInt | None = None
    """Unlike `sliding_window`, this doesn't count the query's own token."""
    attention_value_scale: float | None = 0.707
    hybrid_layer_pattern: list[bool] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: list[bool] | None = None
    swa_num_attention_heads: PositiveInt | None = None
    swa_num_key_value_heads: PositiveInt | None = None
    swa_head_dim: PositiveInt | None = None
    swa_v_head_dim: PositiveInt | None = None
    swa_rope: RopeSpec
    add_swa_attention_sink_bias: bool = True
    add_full_attention_sink_bias: bool = False
    attention_projection_layout: Literal["split", "fused_qkv"] | None = None


def _rope(
    keys: dict[str, Any], layer_type: str, theta_key: str, default_theta: float
) -> dict[str, Any]:
    """The RoPE object is either the same for all layers, or has an entry for each layer type."""
    stated = stated_rope(keys)
    if isinstance(stated, dict):
        stated = stated.get(layer_type, stated)
    theta = keys.get(theta_key, default_theta)
    return gather_rope({"partial_rotary_factor": 0.334} | keys | {"rope_theta": theta}, stated)


def _read_config(keys: dict[str, Any]) -> Config:
    full_rope = _rope(keys, "full_attention", "rope_theta", 5e6)
    window_rope = _rope(keys, "sliding_attention", "swa_rope_theta", 1e4)
    if keys.get("swa_rope_theta"):
        # transformers adds one RoPE object for all layers, with the theta of the full ones.
        window_rope["rope_theta"] = keys["swa_rope_theta"]
    config = Config.model_validate(keys | {"rope_scaling": full_rope, "swa_rope": window_rope})
    epsilon = config.layernorm_epsilon or config.rms_norm_eps
    return config.model_copy(update={"rms_norm_eps": epsilon})


def _full_attention(config: Config) -> AttentionSpec:
    attention = config.attention_spec(
        qkv_bias=config.attention_bias,
        value_scale=config.attention_value_scale or 1.0,
        sinks=config.add_full_attention_sink_bias,
    )
    # The window layers have as many chunks as the full ones, even where they have more KV heads.
    is_fused = config.attention_projection_layout == "fused_qkv"
    qkv_chunks = attention.num_kv_heads if is_fused else 0
    return replace(attention, value_dim=config.v_head_dim, qkv_chunks=qkv_chunks)


def _sliding_attention(config: Config, full: AttentionSpec) -> AttentionSpec:
    window = config.sliding_window_size + 1 if config.sliding_window_size else config.sliding_window
    return replace(
        full,
        num_heads=config.swa_num_attention_heads or full.num_heads,
        num_kv_heads=config.swa_num_key_value_heads or 2 * full.num_kv_heads,
        key_dim=config.swa_head_dim or full.key_dim,
        value_dim=config.swa_v_head_dim or full.value_dim,
        rope=config.swa_rope,
        window=window,
        sinks=config.add_swa_attention_sink_bias,
    )


def _which_layers_slide(config: Config) -> list[bool]:
    if stated := config.layers_of_type("sliding_attention") or config.hybrid_layer_pattern:
        return stated
    return [
        index > 0 and (index + 1) % FULL_ATTENTION_INTERVAL != 0
        for index in range(config.num_hidden_layers)
    ]


def _which_layers_have_experts(config: Config) -> list[bool]:
    if config.mlp_layer_types:
        return [kind == "sparse" for kind in config.mlp_layer_types]
    return config.moe_layer_freq or [index > 0 for index in range(config.num_hidden_layers)]


def _mtp_layer(index: int, attention: AttentionSpec, mlp: MlpSpec) -> MtpLayerSpec:
    prefix = f"model.mtp.layers.{index}"
    return MtpLayerSpec(
        LayerSpec(prefix, attention, mlp, mlp_norm="pre_mlp_layernorm"),
        embedding_norm=f"{prefix}.enorm",
        hidden_norm=f"{prefix}.hnorm",
        projection=f"{prefix}.eh_proj",
        final_norm=f"{prefix}.final_layernorm",
    )


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = _read_config(keys)
    full = _full_attention(config)
    sliding = _sliding_attention(config, full)
    is_sliding = _which_layers_slide(config)
    has_experts = _which_layers_have_experts(config)
    if not len(is_sliding) == len(has_experts) == config.num_hidden_layers:
        raise ValueError("its lists of layer types must have num_hidden_layers entries")
    dense = MlpSpec(config.intermediate_size)
    experts = config.moe_spec()
    layers = [
        (sliding if slides else full, experts if is_sparse else dense)
        for slides, is_sparse in zip(is_sliding, has_experts, strict=True)
    ]
    mtp_layers = tuple(_mtp_layer(index, sliding, dense) for index in range(NUM_MTP_LAYERS))
    return ModelSpec.of(config, layers, mtp_layers=mtp_layers, mtp_reads_normed=False)
