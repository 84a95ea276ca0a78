"""DeepSeek-V3: latent attention, and routed experts beside shared ones."""

import math
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from pdmesh.layers.specs import LatentSpec, LayerSpec, MlpSpec, MoeSpec
from pdmesh.models.config import RoutedConfig
from pdmesh.models.spec import ModelSpec, MtpLayerSpec


class Config(RoutedConfig, frozen=True):
    q_lora_rank: PositiveInt | None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    first_k_dense_replace: NonNegativeInt
    moe_layer_freq: Literal[1] = 1


def _attention(config: Config) -> LatentSpec:
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.rope_type != "default" and rope.mscale_all_dim:
        yarn_mscale = 1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1.0))
        scale *= yarn_mscale**2
    return LatentSpec(
        num_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_rank=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        rope=rope,
        interleaved=config.rope_interleave,
        bias=config.attention_bias,
        scale=scale,
    )


def _mlp(config: Config, layer_index: int) -> MlpSpec | MoeSpec:
    if layer_index < config.first_k_dense_replace:
        return MlpSpec(config.intermediate_size)
    return config.moe_spec()


def describe(keys: dict[str, Any]) -> ModelSpec:
    config = Config.model_validate(keys)
    attention = _attention(config)
    num_layers = config.num_hidden_layers
    prefix = f"model.layers.{num_layers}"  # The MTP head is stored as one more layer.
    mtp_layer = MtpLayerSpec(
        LayerSpec(prefix, attention, _mlp(config, num_layers)),
        embedding_norm=f"{prefix}.enorm",
        hidden_norm=f"{prefix}.hnorm",
        projection=f"{prefix}.eh_proj",
        final_norm=f"{prefix}.shared_head.norm",
    )
    layers = [(attention, _mlp(config, index)) for index in range(num_layers)]
    return ModelSpec.of(config, layers, mtp_layers=(mtp_layer,))
