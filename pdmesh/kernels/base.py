"""What a kernel back end provides. Rows are tokens, from any mix of sequences."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pdmesh.kernels.matrix import Matrix
from pdmesh.kv.pool import KvPool, LayerCache
from pdmesh.kv.spans import Segment, Span
from pdmesh.kv.views import Copy, convert


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[row, in] to [row, out], plus `residual`."""


class Table(Linear, Protocol):
    """A linear layer that is also an embedding, so that tied weights are stored once."""

    def rows(self, ids: Tensor) -> Tensor:
        """The weight's rows, in the compute type."""


class Attention(Protocol):
    """Paged attention for one batch, prepared once and used by every layer."""

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor | None) -> None:
        """Stores the batch's [row, head, dim] keys, and values unless the cache is latent."""

    def attend(
        self, cache: LayerCache, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention of [row, head, dim] over the cache, as [row, head * dim].

        `sinks` has, for each head, the score of a key that adds no value.
        """


class RefillableAttention(Attention, Protocol):
    """For single tokens. Its arrays keep their addresses, as a CUDA graph needs."""

    def refill(self, spans: Sequence[Span]) -> None:
        """The rows after these spans are padding, as all are at first."""


class Recurrence(Protocol):
    """A gated delta net's work on one batch's segments. Rows outside them come back as zeros."""

    def convolve(self, state: LayerCache, x: Tensor, weight: Tensor) -> Tensor:
        """silu of the causal convolution of [row, head, dim] with [tap, head, dim]."""

    def delta(self, state: LayerCache, qkv: Sequence[Tensor], gates: "Gates") -> Tensor:
        """The gated delta rule, as [row, head, value dim]. Q and K may have fewer heads than V."""


class Gates(NamedTuple):
    """In float32. At each token a head's state is multiplied by exp(rate * softplus(step))."""

    steps: Tensor
    """[row, head]"""
    rates: Tensor
    """[head]"""
    strengths: Tensor
    """[row, head]: the share of its error that a token corrects."""


@dataclass(frozen=True)
class Norm:
    kernels: "Kernels"
    weight: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.epsilon)


class DenseLayer(NamedTuple):
    """Plain grouped-query attention and a gated MLP, each after a norm, on one rank."""

    mixer_norm: Norm
    qk_norms: Sequence[Norm]
    mlp_norm: Norm
    linears: Sequence[Callable[[Tensor], Tensor]]
    """To Q, K and V; from attention; the gate and up projections; and down."""
    rope: Tensor
    slot: tuple[int, int]
    """Its cache group, and its place in that."""
    heads: int
    scale: float


class Stack(Protocol):
    def __call__(self, x: Tensor, attention: Attention, count: int) -> bool:
        """Takes x through its first layers, in place. False if that attention is another kind."""


class Kernels(ABC):
    """Weights come in as stored, on the CPU, and keep their type."""

    name: str
    device: torch.device
    dtype: torch.dtype
    weight_bytes = 0
    """What its layers hold."""

    @abstractmethod
    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Table:
        """A layer from an [out, in] weight."""

    @abstractmethod
    def gated_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """silu(gate) * up, where the weight is the gate's rows and then the up projection's."""

    @abstractmethod
    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """[row, head, in] to [row, head, out], from a [head, out, in] weight."""

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def sigmoid(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalises the last axis. `weight` is in the compute type."""

    @abstractmethod
    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        """Applies RoPE, in place, to as many of the first dims of [row, head, dim] as it covers.

        `cos_sin` is [row, dim]: cosines, then sines.
        """

    @abstractmethod
    def attention(self, spans: Sequence[Span], page_size: int) -> Attention: ...

    @abstractmethod
    def recurrence(self, segments: Sequence[Segment]) -> Recurrence: ...

    def refillable_attention(self, rows: int, page_size: int, pages: int) -> RefillableAttention:
        """`pages` is the most that its rows' page tables hold together."""
        raise NotImplementedError(f"the {self.name} kernels can't run in a graph")

    def stack(self, layers: Sequence[DenseLayer], pool: KvPool) -> Stack | None:
        """The layers as one operation, if it has such a thing for them."""
        return None

    def copy_tokens(self, copies: Sequence[Copy]) -> None:
        """Copies between any geometries. All have the same types, layers and number of tokens."""
        for source, destination, scales in copies:
            destination.write(convert(source.read(), destination.view.dtype, scales))
