"""Describes each kind of layer, and the caches that it needs. It loads no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from pdmesh.kv.geometry import CacheGroup, GroupKind, KvDtype


class RopeSpec(BaseModel, frozen=True):
    """RoPE's parameters, under the names that config.json gives them."""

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


class CacheSlot(NamedTuple):
    """Where a layer's cache is: its cache group, and its index among that group's layers."""

    group: int
    layer: int


def _splits_or_replicates(num_heads: int, num_ranks: int) -> bool:
    """Whether each rank can have equally many heads, or each head equally many ranks."""
    return num_heads % num_ranks == 0 or num_ranks % num_heads == 0


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention with RoPE."""

    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    rope: RopeSpec
    window: int = 0
    """The sliding window in tokens, or zero for full attention."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False
    sinks: bool = False
    value_scale: float = 1.0
    score_scale: float | None = None
    """Scores are multiplied by this. By default they are divided by the root of `key_dim`."""
    output_scale: float = 1.0
    qkv_chunks: int = 0
    """If it isn't zero, Q, K and V are stored as one matrix of this many chunks. A chunk has its
    share of the Q heads, then of the K heads, and then of the V heads."""

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_kv_heads} KV heads don't divide {self.num_heads} heads")
        if self.num_kv_heads % (self.qkv_chunks or 1):
            raise ValueError(
                f"{self.num_kv_heads} KV heads can't be fused in {self.qkv_chunks} equal chunks"
            )

    @property
    def query_dim(self) -> int:
        """With an output gate, q_proj gives each head's query and then that head's gate."""
        return self.key_dim + self.value_dim if self.output_gate else self.key_dim

    @property
    def caches(self) -> list[CacheGroup]:
        return [CacheGroup(1, self.num_kv_heads, self.key_dim, self.value_dim, self.window)]

    def splits_over(self, num_ranks: int) -> bool:
        if self.num_heads % num_ranks:
            return False
        return _splits_or_replicates(self.num_kv_heads, num_ranks)

    def __str__(self) -> str:
        return f"{self.num_heads} heads and {self.num_kv_heads} KV heads"


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention (MLA): all heads' keys and values come from one small vector.

    A key has `nope_dim` elements without RoPE, then `rotary_dim` with it, which all heads share.
    """

    num_heads: int
    query_rank: int | None
    latent_rank: int
    nope_dim: int
    rotary_dim: int
    value_dim: int
    rope: RopeSpec
    interleaved: bool
    """Whether RoPE rotates pairs of neighbouring elements."""
    bias: bool
    scale: float

    @property
    def caches(self) -> list[CacheGroup]:
        width = self.latent_rank + self.rotary_dim
        return [CacheGroup(1, 1, width, self.latent_rank, kind=GroupKind.LATENT)]

    def splits_over(self, num_ranks: int) -> bool:
        return self.num_heads % num_ranks == 0

    def __str__(self) -> str:
        return f"{self.num_heads} heads"


def _state(num_heads: int, width: int, dtype: KvDtype | None) -> CacheGroup:
    return CacheGroup(1, num_heads, width, 0, kind=GroupKind.STATE, dtype=dtype)


@dataclass(frozen=True)
class DeltaSpec:
    """A gated delta net, which is a recurrent layer."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    state_dtype: KvDtype

    @property
    def qkv_shapes(self) -> list[tuple[int, int]]:
        """The number of heads and the head size, for each of Q, K and V."""
        key_shape = self.num_key_heads, self.key_dim
        return [key_shape, key_shape, (self.num_value_heads, self.value_dim)]

    @property
    def caches(self) -> list[CacheGroup]:
        """The convolution states of Q, K and V, whose type the worker chooses, then the SSM's."""
        num_kept = self.conv_kernel_size - 1
        conv_states = [_state(heads, num_kept * dim, None) for heads, dim in self.qkv_shapes]
        ssm_state = _state(self.num_value_heads, self.key_dim * self.value_dim, self.state_dtype)
        return [*conv_states, ssm_state]

    def splits_over(self, num_ranks: int) -> bool:
        if self.num_value_heads % num_ranks:
            return False
        return _splits_or_replicates(self.num_key_heads, num_ranks)

    def __str__(self) -> str:
        return f"{self.num_value_heads} recurrent heads with {self.num_key_heads} key heads"


@dataclass(frozen=True)
class MlpSpec:
    """A dense gated MLP."""

    intermediate_size: int
    bias: bool = False


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts. A token uses `top_k` experts, from the best `top_groups` groups."""

    num_experts: int
    top_k: int
    intermediate_size: int
    normalise: bool = True
    """Whether the chosen experts' weights are made to sum to 1."""
    sigmoid: bool = False
    """Scores are sigmoids, with a bias that only the choice sees. Otherwise they are a softmax."""
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    shared_size: int = 0
    """The intermediate size of the shared expert, or zero if there is none."""
    shared_name: str = "shared_experts"
    shared_gate: bool = False
    router_name: str = "gate"
    stacked_names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    """The two tensors that hold all the experts, unless each expert has tensors of its own."""

    def __post_init__(self) -> None:
        eligible = self.num_experts // self.num_groups * self.top_groups
        if self.num_experts % self.num_groups or not self.top_k <= eligible <= self.num_experts:
            raise ValueError(
                f"{self.top_k} experts can't be chosen from {self.top_groups} of "
                f"{self.num_groups} equal groups of {self.num_experts} experts"
            )


MixerSpec = AttentionSpec | LatentSpec | DeltaSpec
"""A mixer is the part of a layer that looks at earlier tokens."""


@dataclass(frozen=True)
class LayerSpec:
    """A pre-norm decoder layer. Its tensors' names start with `prefix`."""

    prefix: str
    mixer: MixerSpec
    mlp: MlpSpec | MoeSpec
    mlp_norm: str = "post_attention_layernorm"
    mlp_name: str = "mlp"
