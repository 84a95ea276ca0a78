"""Describes dense layers to csrc/stack.h, which runs them all in one call."""

import struct
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, DenseLayer, Norm
from pdmesh.kernels.cpu.arguments import NULL, CacheView, address
from pdmesh.kernels.cpu.attention import NativeAttention
from pdmesh.kernels.cpu.linear import NativeLinear
from pdmesh.kv.memory import KvMemory, LayerCache

CACHE_DTYPES = (torch.float32, torch.bfloat16)
"""csrc/stack.h can write K and V only in these types."""
NO_NORM = (NULL, 0)

Views = Callable[[LayerCache], tuple[CacheView, CacheView]]


def _double_bits(number: float) -> int:
    """Returns the int64 with this double's bits, since a struct is built as an array of int64."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _norm_fields(norm: Norm, width: int) -> tuple[int, int]:
    return address(norm.weight, width), _double_bits(norm.epsilon)


def _layer_fields(layer: DenseLayer, cache: LayerCache, views: Views, hidden: int) -> list[int]:
    """Checks the layer's shapes, and returns the fields of its `DenseLayer` struct."""
    keys, values = views(cache)
    linears = [linear for linear in layer.linears if isinstance(linear, NativeLinear)]
    qkv, output, gate_and_up, down = linears
    qkv_width = (layer.heads + keys.heads) * keys.width + values.heads * values.width
    mlp_width = down.shape[1]
    rotated_dims = layer.rope.shape[1]
    fits = (
        qkv.shape == (qkv_width, hidden)
        and output.shape == (hidden, layer.heads * values.width)
        and gate_and_up.shape == (mlp_width, hidden)
        and down.shape == (hidden, mlp_width)
        and rotated_dims <= keys.width
        and layer.heads % keys.heads == 0
    )
    if not fits:
        raise ValueError("the layer's parts don't fit each other and its cache")

    fields = list(_norm_fields(layer.mixer_norm, hidden))
    if layer.qk_norms:
        query_norm, key_norm = layer.qk_norms
        fields += _norm_fields(query_norm, keys.width) + _norm_fields(key_norm, keys.width)
    else:
        fields += NO_NORM + NO_NORM
    fields += _norm_fields(layer.mlp_norm, hidden)
    for linear in linears:
        fields += linear.fields
    fields += [keys.address, values.address, address(layer.rope, *layer.rope.shape), rotated_dims]
    fields += [layer.heads, cache.window, cache.pool, _double_bits(layer.scale)]
    return fields


def _cache_of(layer: DenseLayer, kv_memory: KvMemory) -> LayerCache:
    group, index = layer.slot
    return kv_memory.layers[group][index]


class NativeLayerStack:
    def __init__(
        self,
        run: Callable[..., None],
        views: Views,
        layers: Sequence[DenseLayer],
        kv_memory: KvMemory,
    ) -> None:
        self._run = run
        self._layers = layers
        self._hidden = len(layers[0].mixer_norm.weight)
        self._max_positions = min(len(layer.rope) for layer in layers)
        self._cache_by_pool: dict[int, tuple[LayerCache, CacheView]] = {}
        """One layer's cache and K view for each pool, to check a batch's pages against."""
        self._layer_fields = array("q")
        for layer in layers:
            cache = _cache_of(layer, kv_memory)
            key_view, _ = views(cache)
            self._cache_by_pool[cache.pool] = (cache, key_view)
            self._layer_fields.extend(_layer_fields(layer, cache, views, self._hidden))
        self._num_pools = max(self._cache_by_pool) + 1

    @staticmethod
    def suits(layers: Sequence[DenseLayer], kv_memory: KvMemory) -> bool:
        """Whether csrc/stack.h can run all of these layers."""
        for layer in layers:
            if not all(isinstance(linear, NativeLinear) for linear in layer.linears):
                return False
            if _cache_of(layer, kv_memory).keys.dtype not in CACHE_DTYPES:
                return False
        return True

    def __call__(self, x: Tensor, attention: Attention, count: int) -> bool:
        if not isinstance(attention, NativeAttention):
            return False
        if max(span.end for span in attention.spans) > self._max_positions:
            raise ValueError(f"the rotary table ends at position {self._max_positions}")
        spans_address = NULL
        page_addresses = array("q", [NULL] * self._num_pools)
        for pool, (cache, view) in self._cache_by_pool.items():
            spans_address, page_addresses[pool] = attention.addresses(cache, view)
        self._run(
            address(x, attention.rows, self._hidden),
            self._layer_fields.buffer_info()[0],
            spans_address,
            page_addresses.buffer_info()[0],
            attention.rows,
            min(count, len(self._layers)),
            len(attention.spans),
        )
        return True
