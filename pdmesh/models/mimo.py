"""MiMo-V2-Flash: window layers with sinks, full layers, values narrower than keys, and experts.

The published config.json and the one that transformers saves name several things differently.
"""

from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from pdmesh.models.config import RopeSpec, RoutedConfig, gather_rope
from pdmesh.models.spec import AttentionSpec, HeadSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec

THETAS = {"full_attention": ("rope_theta", 5e6), "sliding_attention": ("swa_rope_theta", 1e4)}


class Config(RoutedConfig, frozen=True):
    has_partial_rope = True

    head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 128
    rms_norm_eps: PositiveFloat = 1e-5
    layernorm_epsilon: PositiveFloat | None = None
    sliding_window: PositiveInt = 129
    sliding_window_size: PositiveInt | None = None
    """Earlier tokens, which leaves out the query's own."""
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


def _read(keys: dict[str, Any]) -> Config:
    stated, ropes = keys.get("rope_scaling") or keys.get("rope_parameters") or {}, []
    for kind, (key, theta) in THETAS.items():
        beside = {"partial_rotary_factor": 0.334} | keys | {"rope_theta": keys.get(key, theta)}
        ropes.append(
            gather_rope(beside, stated.get(kind, stated) if isinstance(stated, dict) else stated)
        )
    config = Config.model_validate(keys | {"rope_scaling": ropes[0], "swa_rope": ropes[1]})
    return config.model_copy(
        update={"rms_norm_eps": config.layernorm_epsilon or config.rms_norm_eps}
    )


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = _read(keys)
    full = replace(
        AttentionSpec.of(config, qkv_bias=config.attention_bias),
        value_dim=config.v_head_dim,
        value_scale=config.attention_value_scale or 1.0,
        sinks=config.add_full_attention_sink_bias,
    )
    earlier = config.sliding_window_size
    window = replace(
        full,
        heads=config.swa_num_attention_heads or full.heads,
        kv_heads=config.swa_num_key_value_heads or 2 * full.kv_heads,
        key_dim=config.swa_head_dim or full.key_dim,
        value_dim=config.swa_v_head_dim or full.value_dim,
        rope=config.swa_rope,
        window=earlier + 1 if earlier else config.sliding_window,
        sinks=config.add_swa_attention_sink_bias,
    )
    indices = range(config.num_hidden_layers)
    slides = config.layers_of_type("sliding_attention") or config.hybrid_layer_pattern
    slides = slides or [bool(i and (i + 1) % 6) for i in indices]
    sparse = [kind == "sparse" for kind in config.mlp_layer_types or []] or config.moe_layer_freq
    sparse = sparse or [i > 0 for i in indices]
    if not len(slides) == len(sparse) == len(indices):
        raise ValueError("its lists of layer types must have num_hidden_layers entries")
    dense, experts, prefix = (
        MlpSpec(config.intermediate_size),
        MoeSpec.routed(config),
        "model.mtp.layers.0",
    )
    head = HeadSpec(
        LayerSpec(prefix, window, dense, mlp_norm="pre_mlp_layernorm"),
        *(f"{prefix}.{name}" for name in ("enorm", "hnorm", "eh_proj", "final_layernorm")),
    )
    return ModelSpec.of(
        config,
        [(window if slides[i] else full, experts if sparse[i] else dense) for i in indices],
        head=head,
    )
