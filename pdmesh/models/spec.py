"""A model as layers of a few kinds, which is all that the rest knows of a family. No torch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from pdmesh.kv.geometry import CacheGroup, GroupKind, KvDtype
from pdmesh.kv.memo import Memoising
from pdmesh.models.config import DecoderConfig, RopeSpec, RoutedConfig


def _shareable(heads: int, ranks: int) -> bool:
    return not (heads % ranks and ranks % heads)


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention with RoPE."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    rope: RopeSpec
    window: int = 0
    """Zero is full attention."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    sinks: bool = False
    value_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads don't divide {self.heads} heads")

    @classmethod
    def of(cls, config: DecoderConfig, **own: Any) -> Self:
        heads = config.num_attention_heads
        dim = config.head_dim or config.hidden_size // heads
        return cls(
            heads, config.num_key_value_heads or heads, dim, dim, config.rope_parameters, **own
        )

    @property
    def caches(self) -> list[CacheGroup]:
        return [CacheGroup(1, self.kv_heads, self.key_dim, self.value_dim, self.window)]

    def splits_over(self, ranks: int) -> bool:
        return not self.heads % ranks and _shareable(self.kv_heads, ranks)

    def __str__(self) -> str:
        return f"{self.heads} heads and {self.kv_heads} KV heads"


@dataclass(frozen=True)
class LatentSpec:
    """Attention whose keys and values are all made from one small vector for each token."""

    heads: int
    query_rank: int | None
    latent_rank: int
    plain_dim: int
    rotary_dim: int
    """A key is a plain part, and a rotated part that all heads share."""
    value_dim: int
    rope: RopeSpec
    interleaved: bool
    """Whether RoPE's pairs are neighbours."""
    bias: bool
    scale: float

    @property
    def caches(self) -> list[CacheGroup]:
        width = self.latent_rank + self.rotary_dim
        return [CacheGroup(1, 1, width, self.latent_rank, kind=GroupKind.LATENT)]

    def splits_over(self, ranks: int) -> bool:
        return not self.heads % ranks

    def __str__(self) -> str:
        return f"{self.heads} heads"


@dataclass(frozen=True)
class DeltaSpec:
    """A gated delta net."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    state_dtype: KvDtype

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The heads and head size of Q, K and V."""
        return [(self.key_heads, self.key_dim)] * 2 + [(self.value_heads, self.value_dim)]

    @property
    def caches(self) -> list[CacheGroup]:
        """Each block's convolution, whose type is left to the worker, then the recurrence."""
        sizes = [(heads, (self.taps - 1) * dim, None) for heads, dim in self.blocks]
        return [
            CacheGroup(1, heads, width, 0, kind=GroupKind.STATE, dtype=dtype)
            for heads, width, dtype in [
                *sizes,
                (self.value_heads, self.key_dim * self.value_dim, self.state_dtype),
            ]
        ]

    def splits_over(self, ranks: int) -> bool:
        return not self.value_heads % ranks and _shareable(self.key_heads, ranks)

    def __str__(self) -> str:
        return f"{self.value_heads} recurrent heads with {self.key_heads} key heads"


@dataclass(frozen=True)
class MlpSpec:
    size: int
    bias: bool = False


@dataclass(frozen=True)
class MoeSpec:
    num_experts: int
    top_k: int
    size: int
    normalise: bool = True
    """Whether the chosen experts' weights are made to sum to 1."""
    sigmoid: bool = False
    """Scores are sigmoids, with a bias that only the choice sees. Otherwise they are a softmax."""
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    shared_size: int = 0
    shared_name: str = "shared_experts"
    shared_gate: bool = False

    def __post_init__(self) -> None:
        eligible = self.num_experts // self.groups * self.top_groups
        if self.num_experts % self.groups or not self.top_k <= eligible <= self.num_experts:
            raise ValueError(
                f"{self.top_k} experts can't be chosen from {self.top_groups} of "
                f"{self.groups} equal groups of {self.num_experts} experts"
            )

    @classmethod
    def routed(cls, config: RoutedConfig) -> Self:
        return cls(
            config.n_routed_experts,
            config.num_experts_per_tok,
            config.moe_intermediate_size,
            config.norm_topk_prob,
            sigmoid=True,
            groups=config.n_group or 1,
            top_groups=config.topk_group or 1,
            scale=config.routed_scaling_factor or 1.0,
            shared_size=config.moe_intermediate_size * (config.n_shared_experts or 0),
        )


MixerSpec = AttentionSpec | LatentSpec | DeltaSpec


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm layer. `prefix` starts its tensors' names."""

    prefix: str
    mixer: MixerSpec
    mlp: MlpSpec | MoeSpec
    mlp_norm: str = "post_attention_layernorm"


@dataclass(frozen=True)
class HeadSpec:
    """A multi-token-prediction head: its layer, and the names of the tensors around it."""

    layer: LayerSpec
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True)
class ModelSpec(Memoising):
    config: DecoderConfig
    layers: tuple[LayerSpec, ...]
    head: HeadSpec | None = None
    norm_offset: float = 0.0
    """What is added to a norm's stored weight."""
    scale_block: tuple[int, int] = (128, 128)
    """Outputs and inputs that share a scale in an FP8 checkpoint."""

    @classmethod
    def of(
        cls, config: DecoderConfig, parts: list[tuple[MixerSpec, MlpSpec | MoeSpec]], **own: Any
    ) -> Self:
        if all(isinstance(mixer, DeltaSpec) for mixer, _ in parts):
            raise ValueError("none of its layers has attention")
        layers = (LayerSpec(f"model.layers.{i}", *part) for i, part in enumerate(parts))
        return cls(config, tuple(layers), **own)

    @property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        return (*self.layers, self.head.layer) if self.head else self.layers

    @property
    def experts(self) -> MoeSpec | None:
        return next((x.mlp for x in self.layers if isinstance(x.mlp, MoeSpec)), None)

    @property
    def context_length(self) -> int:
        rope = self.config.rope_parameters
        stretched = rope.factor * rope.original_max_position_embeddings
        return max(self.config.max_position_embeddings, int(stretched * (rope.rope_type == "yarn")))

    @cached_property
    def _members(self) -> list[tuple[CacheGroup, list[LayerSpec]]]:
        members: dict[tuple[CacheGroup, int], list[LayerSpec]] = {}
        for index, layer in enumerate(self.all_layers):
            for place, cache in enumerate(layer.mixer.caches):
                group = replace(cache, is_draft=index == len(self.layers))
                members.setdefault((group, place), []).append(layer)
        groups = [
            (replace(g, num_layers=len(layers)), layers) for (g, _), layers in members.items()
        ]
        return sorted(
            groups, key=lambda x: (x[0].is_draft, x[0].kind is GroupKind.STATE, x[0].window)
        )

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Full attention first, then windows, states, and the head's."""
        return tuple(group for group, _ in self._members)

    def cache_slots(self, layer: LayerSpec) -> list[tuple[int, int]]:
        """For each of its mixer's caches, the group and the place among that group's layers."""
        groups = enumerate(layers for _, layers in self._members)
        return [(group, layers.index(layer)) for group, layers in groups if layer in layers]
