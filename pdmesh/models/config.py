"""The keys of config.json that the families share, under their published names."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator


class RopeSpec(BaseModel, frozen=True):
    # Dynamic scaling begins past max_position_embeddings, which no request may reach.
    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True


def gather_rope(config: dict[str, Any], own: object) -> dict[str, Any]:
    """Older checkpoints spread RoPE over `rope_scaling` and keys beside it."""
    if not isinstance(own, dict):
        raise ValueError("rope_scaling must be an object")
    older = {
        "rope_type": own.get("type"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return {key: value for key, value in [*older.items(), *own.items()] if value is not None}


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
        own = config.get("rope_scaling") or config.get("rope_parameters") or {}
        return config | {"rope_parameters": gather_rope(config, own)}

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
        """Which layers `layer_types` gives this type. The others must be full attention."""
        if unknown := set(self.layer_types or []) - {kind, "full_attention"}:
            raise ValueError(f"layer_types has {min(unknown)}, which this family doesn't")
        return [name == kind for name in self.layer_types] if self.layer_types else None


class RoutedConfig(DecoderConfig, frozen=True):
    """Experts that are scored by a sigmoid and chosen from the best groups."""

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
