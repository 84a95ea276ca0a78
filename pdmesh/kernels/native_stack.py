"""Describes dense layers to csrc/stack.h, which runs them all in one call."""

import struct
from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pdmesh.kernels.base import Attention, DenseLayer, Norm
from pdmesh.kernels.native_args import CacheView, address
from pdmesh.kernels.native_attention import NativeAttention
from pdmesh.kernels.native_linear import NativeLinear
from pdmesh.kv.pool import KvPool, LayerCache

CACHE_TYPES = (torch.float32, torch.bfloat16)

Views = Callable[[LayerCache], tuple[CacheView, CacheView]]


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _norm(norm: Norm, width: int) -> tuple[int, int]:
    return address(norm.weight, width), _bits(norm.epsilon)


def _fields(layer: DenseLayer, cache: LayerCache, views: Views, hidden: int) -> list[int]:
    keys, values = views(cache)
    qkv, output, gate_and_up, down = linears = [
        x for x in layer.linears if isinstance(x, NativeLinear)
    ]
    projected = (layer.heads + keys.heads) * keys.width + values.heads * values.width
    units, rotated = down.shape[1], layer.rope.shape[1]
    mixed = layer.heads * values.width
    shapes = [(projected, hidden), (hidden, mixed), (units, hidden), (hidden, units)]
    if [x.shape for x in linears] != shapes or rotated > keys.width or layer.heads % keys.heads:
        raise ValueError("the layer's parts don't fit each other and its cache")
    return [
        *_norm(layer.mixer_norm, hidden),
        *([field for norm in layer.qk_norms for field in _norm(norm, keys.width)] or [0] * 4),
        *_norm(layer.mlp_norm, hidden),
        *(field for linear in (qkv, output, gate_and_up, down) for field in linear.fields),
        *(keys.address, values.address, address(layer.rope, *layer.rope.shape), rotated),
        *(layer.heads, cache.window, cache.pool, _bits(layer.scale)),
    ]


class NativeStack:
    def __init__(
        self, run: Callable[..., None], views: Views, layers: Sequence[DenseLayer], pool: KvPool
    ) -> None:
        caches = [pool.layers[group][place] for group, place in (x.slot for x in layers)]
        self._run = run
        self._layers = layers
        self._hidden = len(layers[0].mixer_norm.weight)
        self._positions = min(len(layer.rope) for layer in layers)
        self._caches = {cache.pool: (cache, views(cache)[0]) for cache in caches}
        self._fields = array("q")
        for layer, cache in zip(layers, caches, strict=True):
            self._fields.extend(_fields(layer, cache, views, self._hidden))

    @staticmethod
    def suits(layers: Sequence[DenseLayer], pool: KvPool) -> bool:
        return all(
            all(isinstance(linear, NativeLinear) for linear in layer.linears)
            and pool.layers[layer.slot[0]][layer.slot[1]].keys.dtype in CACHE_TYPES
            for layer in layers
        )

    def __call__(self, x: Tensor, attention: Attention, count: int) -> bool:
        if not isinstance(attention, NativeAttention):
            return False
        if max(span.end for span in attention.spans) > self._positions:
            raise ValueError(f"the rotary table ends at position {self._positions}")
        spans, pages = 0, array("q", [0] * (1 + max(self._caches)))
        for index, (cache, view) in self._caches.items():
            spans, pages[index] = attention.tables(cache, view)
        self._run(
            address(x, attention.rows, self._hidden),
            self._fields.buffer_info()[0],
            spans,
            pages.buffer_info()[0],
            attention.rows,
            min(count, len(self._layers)),
            len(attention.spans),
        )
        return True
