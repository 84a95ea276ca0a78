"""What a checkpoint's config.json says about a decoder. Reading it needs no torch."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pdmesh.kv.geometry import CacheGroup


class RopeSpec(BaseModel, frozen=True):
    # Dynamic scaling begins past max_position_embeddings, which no request may reach.
    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Literal[1] = 1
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


class DecoderConfig(BaseModel, frozen=True):
    """The keys that the families share, under their published names."""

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
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_parameters: RopeSpec

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Older checkpoints spread RoPE over `rope_theta` and `rope_scaling`."""
        own = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(own, dict):
            raise ValueError("rope_scaling must be an object")
        older = {
            "rope_type": own.get("type"),
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            "original_max_position_embeddings": config.get("max_position_embeddings"),
        }
        rope = {key: value for key, value in [*older.items(), *own.items()] if value is not None}
        return config | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self


@dataclass(frozen=True)
class DecoderSpec:
    """A pre-norm decoder with RoPE, grouped-query attention and a gated MLP."""

    config: DecoderConfig
    windows: tuple[int, ...]
    """For each layer; zero is full attention."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def head_dim(self) -> int:
        return self.config.head_dim or self.config.hidden_size // self.config.num_attention_heads

    @property
    def num_kv_heads(self) -> int:
        return self.config.num_key_value_heads or self.config.num_attention_heads

    @property
    def context_length(self) -> int:
        rope = self.config.rope_parameters
        stretched = rope.factor * rope.original_max_position_embeddings
        return max(self.config.max_position_embeddings, int(stretched * (rope.rope_type == "yarn")))

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return tuple(
            CacheGroup(num_layers, self.num_kv_heads, self.head_dim, self.head_dim, window)
            for window, num_layers in Counter(self.windows).items()
        )

    def cache_slot(self, layer: int) -> tuple[int, int]:
        """The layer's group, and its place among that group's layers."""
        window = self.windows[layer]
        return list(Counter(self.windows)).index(window), self.windows[:layer].count(window)
