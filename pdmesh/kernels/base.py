"""The operations that a kernel back end provides. A row is one token, of any sequence."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from pdmesh.kernels.experts import Experts, GatedMlp, Router, Routing
from pdmesh.kernels.matrix import Matrix
from pdmesh.kv.memory import KvMemory, LayerCache
from pdmesh.kv.spans import Segment, TokenSpan
from pdmesh.kv.views import Copy, copy_tokens

if TYPE_CHECKING:
    from pdmesh.kernels.fusion import FusedLayer, LayerStack


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Maps [..., in] to [..., out], and adds `residual`."""


class EmbeddingTable(Linear, Protocol):
    """A linear layer that is also an embedding table, so that tied weights are stored once."""

    def rows(self, ids: Tensor) -> Tensor:
        """Returns these rows of the weight, in the compute type."""


class Attention(Protocol):
    """Paged attention for one batch, prepared once and used by every layer."""

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        """Stores the batch's [row, head, dim] keys, and values unless the cache is latent."""

    def attend(
        self,
        cache: LayerCache,
        queries: Tensor,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> Tensor:
        """Returns the causal attention of [row, head, dim] over the cache, as [row, head * dim].

        `sinks` has, for each head, the score of a key that adds no value. Unless `soft_cap` is
        zero, each other key's score s becomes soft_cap * tanh(s / soft_cap).
        """


class RefillableAttention(Attention, Protocol):
    """Attention for a fixed number of rows, whose arrays keep their addresses for a CUDA graph."""

    def refill(self, spans: Sequence[TokenSpan]) -> None:
        """Takes a new batch. Any further rows are padding, as all are before the first refill."""


class Recurrence(Protocol):
    """A gated delta net's work on one batch's segments. Rows outside them come back as zeros."""

    def convolve(self, state: LayerCache, x: Tensor, weight: Tensor) -> Tensor:
        """Returns silu of the causal convolution of [row, head, dim] with [tap, head, dim]."""

    def delta(self, state: LayerCache, qkv: Sequence[Tensor], gates: "DeltaGates") -> Tensor:
        """Applies the gated delta rule, and returns [row, head, value dim].

        Q and K may have fewer heads than V.
        """


class RefillableRecurrence(Recurrence, Protocol):
    """A recurrence over a fixed number of rows, whose array keeps its address for a CUDA graph.

    A row that lies between two segments comes back with any value.
    """

    def refill(self, segments: Sequence[Segment]) -> None:
        """Takes a new batch. Any further rows are padding, as all are before the first refill."""


class DeltaGates(NamedTuple):
    """The gates of the delta rule, in float32.

    At each token a head's state is multiplied by exp(rate * softplus(step)).
    """

    steps: Tensor
    """The time step before its softplus (`a + dt_bias` in transformers), as [row, head]."""
    rates: Tensor
    """The decay rate (`-exp(A_log)` in transformers), as [head]."""
    strengths: Tensor
    """The share of the state's error that a token corrects (`beta`), as [row, head]."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm with its weight."""

    kernels: "Kernels"
    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.epsilon)


class Kernels(ABC):
    """A back end. Weights are given to it as stored, on the CPU."""

    name: str
    device: torch.device
    dtype: torch.dtype
    """The compute type: that of the tensors which pass between the kernels."""
    weight_bytes = 0
    """The bytes of weights in all the layers that these kernels have made."""
    _loading_lock = threading.RLock()
    """Several threads may make layers at once."""

    @property
    def product_dtype(self) -> torch.dtype:
        """The `dtype` setting. Matrix products round their inputs to it."""
        return self.dtype

    def count_weight_bytes(self, num_bytes: int) -> None:
        with self._loading_lock:
            self.weight_bytes += num_bytes

    @abstractmethod
    def linear(self, weight: Matrix, bias: Tensor | None = None) -> EmbeddingTable:
        """Makes a layer from an [out, in] weight."""

    def unrounded_linear(self, weight: Tensor, bias: Tensor | None = None) -> EmbeddingTable:
        """Makes a layer whose products are in the compute type, whatever `product_dtype` is."""
        return self.linear(weight, bias)

    @abstractmethod
    def gated_linear(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        """Makes a layer for silu(gate) * up.

        The two weights must be stored alike. `bias` has the gate's, and then that of up.
        """

    @abstractmethod
    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Makes a layer from [row, head, in] to [row, head, out], with a [head, out, in] weight."""

    @abstractmethod
    def router(self, weight: Tensor, routing: Routing) -> Router:
        """Makes a router that computes in float32, from an [expert, in] weight."""

    @abstractmethod
    def experts(self, by_id: Mapping[int, GatedMlp], hidden_size: int, num_experts: int) -> Experts:
        """Joins this rank's experts, whose layers these kernels have made.

        Their ids are consecutive, and `num_experts` counts those of all ranks.
        """

    @abstractmethod
    def sigmoid(self, x: Tensor) -> Tensor: ...

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """Multiplies [row, dim] by the sigmoid of `gate`, which is [row, dim] or [row, 1]."""
        return x * self.sigmoid(gate)

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalises the last axis. `weight` is in the compute type."""

    @abstractmethod
    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        """Applies RoPE, in place, to as many of the first dims of [row, head, dim] as it covers.

        `cos_sin` is [row, dim]: cosines, then sines.
        """

    @abstractmethod
    def attention(self, spans: Sequence[TokenSpan], page_size: int) -> Attention: ...

    @abstractmethod
    def recurrence(self, segments: Sequence[Segment]) -> Recurrence: ...

    def refillable_attention(
        self, rows: int, page_size: int, pages: int, span_rows: int
    ) -> RefillableAttention:
        """Makes attention for `rows` rows, whose page tables total at most `pages` pages.

        `span_rows` is the most rows that one sequence will have: its token and any draft tokens.
        """
        raise NotImplementedError(f"the {self.name} kernels can't run in a graph")

    def refillable_recurrence(self, rows: int, num_slots: int) -> RefillableRecurrence:
        """Makes a recurrence for `rows` rows, over a pool of `num_slots` states."""
        raise NotImplementedError(f"the {self.name} kernels can't run in a graph")

    def stack(self, layers: Sequence["FusedLayer"], kv_memory: KvMemory) -> "LayerStack | None":
        """Returns the layers as one operation, or None if this back end can't fuse them."""
        return None

    def copy_tokens(self, copies: Sequence[Copy]) -> None:
        """Copies between any geometries. The copies share their types, layers and token count."""
        copy_tokens(copies)
