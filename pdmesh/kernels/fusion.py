"""Describes whole layers on one rank, so that a back end can run them all in one call.

The classes in pdmesh/layers/ define what each part computes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Linear, Norm, Recurrence
from pdmesh.kernels.experts import Experts, GatedMlp, Router

Slot = tuple[int, int]
"""A layer's cache group, and its index among that group's layers."""


class Projection(NamedTuple):
    """Linear layers that take one input, and whose outputs lie side by side."""

    parts: Sequence[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [part(x) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


class AttentionMixer(NamedTuple):
    qkv_proj: Projection
    o_proj: Linear
    qk_norms: Sequence[Norm]
    """The norms of Q and of K, or none."""
    rope: Tensor
    """RoPE's table, as [position, dim]: cosines, then sines."""
    slot: Slot
    sinks: Tensor | None
    num_heads: int
    has_output_gate: bool
    scale: float
    value_scale: float
    output_scale: float


class LatentMixer(NamedTuple):
    low_rank_query: tuple[Projection, Norm] | None
    """What comes before `q_proj`, if anything does."""
    q_proj: Projection
    kv_a_proj: Projection
    latent_norm: Norm
    into_latent: Callable[[Tensor], Tensor]
    out_of_latent: Callable[[Tensor], Tensor]
    """This and `into_latent` come from `Kernels.head_linear`."""
    o_proj: Linear
    rope: Tensor
    slot: Slot
    is_interleaved: bool
    scale: float


class DeltaMixer(NamedTuple):
    in_proj: Projection
    out_proj: Linear
    conv_weights: Sequence[Tensor]
    """Those of Q, K and V, each as [tap, head, dim]."""
    qk_norms: Sequence[Norm]
    output_norm: Norm
    slots: Sequence[Slot]
    """The three convolutions' states, then the recurrent state."""
    decay_rates: Tensor
    dt_bias: Tensor


class MoeMlp(NamedTuple):
    router: Router
    experts: Experts
    shared_expert: GatedMlp | None
    shared_gate: Projection | None


FusedMixer = AttentionMixer | LatentMixer | DeltaMixer


class FusedLayer(NamedTuple):
    mixer_norm: Norm
    mixer: FusedMixer
    mlp_norm: Norm
    mlp: GatedMlp | MoeMlp


class LayerStack(Protocol):
    """Consecutive layers that run in one call, with no Python between them."""

    def __call__(
        self, x: Tensor, attention: Attention, recurrence: Recurrence | None, count: int
    ) -> bool:
        """Runs the first `count` layers on `x`, in place. Only a `DeltaMixer` needs `recurrence`.

        Returns False, and does nothing, if `attention` belongs to another back end.
        """
