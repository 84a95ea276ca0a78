"""The keys of config.json that the families share, under their published names."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pdmesh.layers.specs import AttentionSpec, MoeSpec, RopeSpec


def stated_rope(config: dict[str, Any]) -> object:
    """Returns the config's RoPE object, under its older key or its newer one."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def gather_rope(config: dict[str, Any], stated: object) -> dict[str, Any]:
    """Returns a RopeSpec's keys. Older checkpoints have some beside `rope_scaling`, not in it."""
    if not isinstance(stated, dict):
        raise ValueError("rope_scaling must be an object")
    older = {
        "rope_type": stated.get("type"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return {key: value for key, value in [*older.items(), *stated.items()] if value is not None}


class DecoderConfig(BaseModel, frozen=True):
    has_partial_rope: ClassVar[bool] = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: NonNegativeInt | None = 4096
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28
    layer_types: list[str] | None = None
    rope_parameters: RopeSpec

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"rope_parameters": gather_rope(config, stated_rope(config))}

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.rope_parameters.partial_rotary_factor < 1 and not self.has_partial_rope:
            raise ValueError("partial_rotary_factor must be 1 in this family")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    def layers_of_type(self, kind: str) -> list[bool] | None:
        """Says for each layer whether `layer_types` gives it this type, if that key is set.

        The other layers must be full attention.
        """
        if unknown := set(self.layer_types or []) - {kind, "full_attention"}:
            raise ValueError(f"layer_types has {min(unknown)}, which this family doesn't")
        return [name == kind for name in self.layer_types] if self.layer_types else None

    def attention_spec(self, **features: Any) -> AttentionSpec:
        """Returns attention with this config's heads and RoPE, and these further fields."""
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return AttentionSpec(
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_key_value_heads or self.num_attention_heads,
            key_dim=head_dim,
            value_dim=head_dim,
            rope=self.rope_parameters,
            **features,
        )


class RoutedConfig(DecoderConfig, frozen=True):
    """The keys for experts that are scored by a sigmoid and chosen from the best groups."""

    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    n_shared_experts: NonNegativeInt | None = None
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat | None = None
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    def moe_spec(self) -> MoeSpec:
        return MoeSpec(
            num_experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            intermediate_size=self.moe_intermediate_size,
            normalise=self.norm_topk_prob,
            sigmoid=True,
            num_groups=self.n_group or 1,
            top_groups=self.topk_group or 1,
            scale=self.routed_scaling_factor or 1.0,
            shared_size=self.moe_intermediate_size * (self.n_shared_experts or 0),
        )
