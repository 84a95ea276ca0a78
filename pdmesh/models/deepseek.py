"""DeepSeek-V3: latent attention, and routed experts beside shared ones."""

import math
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from pdmesh.models.config import RoutedConfig
from pdmesh.models.spec import HeadSpec, LatentSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec


class Config(RoutedConfig, frozen=True):
    q_lora_rank: PositiveInt | None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    first_k_dense_replace: NonNegativeInt
    moe_layer_freq: Literal[1] = 1


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = Config.model_validate(keys)
    rope, scale = (
        config.rope_parameters,
        (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5,
    )
    if rope.rope_type != "default" and rope.mscale_all_dim:
        scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1.0))) ** 2
    attention = LatentSpec(
        config.num_attention_heads,
        config.q_lora_rank,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
        rope,
        config.rope_interleave,
        config.attention_bias,
        scale,
    )

    def mlp(index: int) -> MlpSpec | MoeSpec:
        is_dense = index < config.first_k_dense_replace
        return MlpSpec(config.intermediate_size) if is_dense else MoeSpec.routed(config)

    count = config.num_hidden_layers
    prefix = f"model.layers.{count}"
    head = HeadSpec(
        LayerSpec(prefix, attention, mlp(count)),
        *(f"{prefix}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
    )
    return ModelSpec.of(config, [(attention, mlp(index)) for index in range(count)], head=head)
