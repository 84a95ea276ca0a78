"""What a kernel back end provides. Rows are tokens, from any mix of sequences."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pdmesh.kv.allocator import Span
from pdmesh.kv.pool import LayerCache
from pdmesh.kv.views import Slab, convert


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[row, in] to [row, out], plus `residual`."""


class Table(Linear, Protocol):
    """A linear layer that is also an embedding, so that tied weights are stored once."""

    def rows(self, ids: Tensor) -> Tensor:
        """The weight's rows, in the compute type."""


class Attention(Protocol):
    """Paged attention for one batch, prepared once and used by every layer."""

    def write(self, cache: LayerCache, keys: Tensor, values: Tensor) -> None:
        """Stores the batch's [row, head, dim] keys and values in their pages."""

    def attend(self, cache: LayerCache, queries: Tensor, scale: float) -> Tensor:
        """Causal attention of [row, head, dim] over the cache, as [row, head * dim]."""


class Kernels(ABC):
    """Weights come in as stored, on the CPU, and keep their type."""

    name: str
    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Table:
        """A layer from an [out, in] weight."""

    @abstractmethod
    def gated_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """silu(gate) * up, where the weight is the gate's rows and then the up projection's."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalises the last axis. `weight` is in the compute type."""

    @abstractmethod
    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        """Applies RoPE to [row, head, dim] in place. `cos_sin` is [row, dim]: cosines, sines."""

    @abstractmethod
    def attention(self, spans: Sequence[Span], page_size: int) -> Attention: ...

    def copy_tokens(self, source: Slab, destination: Slab, scales: Tensor) -> None:
        """Copies between any two geometries. `scales`, by layer, are those of fp8."""
        destination.write(convert(source.read(), destination.view.dtype, scales))
