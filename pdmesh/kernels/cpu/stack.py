"""Describes layers to csrc/stack.h, which runs them all in one call."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, Recurrence
from pdmesh.kernels.cpu.arguments import NULL, Fields, Struct, address
from pdmesh.kernels.cpu.attention import NativeAttention
from pdmesh.kernels.cpu.experts import NO_MLP, NativeExperts, NativeRouter, mlp_fields
from pdmesh.kernels.cpu.linear import weights_of
from pdmesh.kernels.cpu.mixers import MixerStructs, norm_fields, require_fit
from pdmesh.kernels.cpu.recurrence import NativeRecurrence
from pdmesh.kernels.experts import GatedMlp
from pdmesh.kernels.fusion import FusedLayer, MoeMlp
from pdmesh.kv.memory import KvMemory

if TYPE_CHECKING:
    from pdmesh.kernels.cpu.kernels import NativeKernels

CACHE_DTYPES = (torch.float32, torch.bfloat16)
"""csrc/mixers.h can write K and V only in these types."""


def _mlp_pointers(mlp: GatedMlp | MoeMlp, hidden: int) -> Fields:
    """Returns a `Layer`'s pointers to a dense MLP and to a mixture of experts."""
    if isinstance(mlp, GatedMlp):
        return Struct(mlp_fields(mlp, hidden)), None
    router, experts = mlp.router, mlp.experts
    assert isinstance(router, NativeRouter)
    assert isinstance(experts, NativeExperts)
    require_fit(router.hidden == experts.hidden == hidden)
    shared = mlp_fields(mlp.shared_expert, hidden) if mlp.shared_expert else NO_MLP
    shared_gate = None
    if mlp.shared_expert and mlp.shared_gate:
        shared_gate = weights_of(mlp.shared_gate.parts[0], 1, hidden)
    return None, Struct(router.struct, experts.struct, shared, shared_gate)


class NativeLayerStack:
    def __init__(
        self, kernels: "NativeKernels", layers: Sequence[FusedLayer], kv_memory: KvMemory
    ) -> None:
        self._run = kernels.module.run_stack
        self._num_layers = len(layers)
        self._num_pools = len(kv_memory.geometry.pools)
        self._hidden = hidden = len(layers[0].mixer_norm.weight)
        self._mixers = MixerStructs(kernels, kv_memory, hidden)
        layer_fields = [
            (
                norm_fields(layer.mixer_norm, hidden),
                norm_fields(layer.mlp_norm, hidden),
                self._mixers.pointers(layer.mixer),
                _mlp_pointers(layer.mlp, hidden),
            )
            for layer in layers
        ]
        self._layers = Struct(*layer_fields)

    @property
    def can_write_caches(self) -> bool:
        return all(view.dtype in CACHE_DTYPES for _, view in self._mixers.paged_caches.values())

    def __call__(
        self, x: Tensor, attention: Attention, recurrence: Recurrence | None, count: int
    ) -> bool:
        if not isinstance(attention, NativeAttention):
            return False
        mixers = self._mixers
        if max(span.end for span in attention.spans) > mixers.max_positions:
            raise ValueError(f"the rotary table ends at position {mixers.max_positions}")
        spans_address = NULL
        page_addresses = array("q", [NULL] * self._num_pools)
        for pool, (cache, view) in mixers.paged_caches.items():
            spans_address, page_addresses[pool] = attention.addresses(cache, view)
        segments_address, num_segments = NULL, 0
        if mixers.num_state_slots is not None:
            assert isinstance(recurrence, NativeRecurrence)
            segments_address, num_segments = recurrence.segments(
                attention.rows, mixers.num_state_slots
            )
        self._run(
            address(x, attention.rows, self._hidden),
            self._layers.address,
            min(count, self._num_layers),
            spans_address,
            page_addresses.buffer_info()[0],
            segments_address,
            attention.rows,
            len(attention.spans),
            num_segments,
        )
        return True
