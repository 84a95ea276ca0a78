"""Describes mixers to csrc/mixers.h, once their parts are known to fit their caches."""

import sys
from typing import TYPE_CHECKING

from torch import Tensor

from pdmesh.kernels.base import Norm
from pdmesh.kernels.cpu.arguments import CacheView, Fields, Struct, checked
from pdmesh.kernels.cpu.linear import NativeHeadLinear, NativeLinear, weights_of
from pdmesh.kernels.fusion import (
    AttentionMixer,
    DeltaMixer,
    FusedMixer,
    LatentMixer,
    Projection,
    Slot,
)
from pdmesh.kv.memory import KvMemory, LayerCache

if TYPE_CHECKING:
    from pdmesh.kernels.cpu.kernels import NativeKernels

NO_NORM = (None, 0, 0.0)
NO_PROJECTION = (None, 0, 0)


def require_fit(fits: bool) -> None:
    if not fits:
        raise ValueError("the layer's parts don't fit each other and its cache")


def norm_fields(norm: Norm, width: int) -> Fields:
    return checked(norm.weight, width), width, float(norm.epsilon)


def _projection_fields(projection: Projection, columns: int, depth: int) -> Fields:
    parts = [part for part in projection.parts if isinstance(part, NativeLinear)]
    require_fit(sum(part.columns for part in parts) == columns)
    return Struct(*(weights_of(part, part.columns, depth) for part in parts)), len(parts), columns


class MixerStructs:
    """Makes the structs of a stack's mixers, and notes what a batch must be checked against."""

    def __init__(self, kernels: "NativeKernels", kv_memory: KvMemory, hidden: int) -> None:
        self._kernels = kernels
        self._kv_memory = kv_memory
        self._hidden = hidden
        self.max_positions = sys.maxsize
        self.paged_caches: dict[int, tuple[LayerCache, CacheView]] = {}
        """One layer's cache and K view for each pool."""
        self.num_state_slots: int | None = None

    def pointers(self, mixer: FusedMixer) -> Fields:
        """Returns a `Layer`'s pointers to attention, to latent attention and to a delta net."""
        if isinstance(mixer, AttentionMixer):
            return self._attention(mixer), None, None
        if isinstance(mixer, LatentMixer):
            return None, self._latent(mixer), None
        return None, None, self._delta_net(mixer)

    def _cache(self, slot: Slot) -> LayerCache:
        group, index = slot
        return self._kv_memory.layers[group][index]

    def _views(self, slot: Slot) -> tuple[CacheView, CacheView]:
        return self._kernels.views(self._cache(slot))

    def _paged_cache_fields(self, slot: Slot) -> Fields:
        cache = self._cache(slot)
        keys, values = self._views(slot)
        self.paged_caches[cache.pool] = (cache, keys)
        product = self._kernels.attention_product(keys)
        return keys.address, values.address, cache.window, cache.pool, product

    def _rope_fields(self, table: Tensor) -> Fields:
        num_positions, num_rotated = table.shape
        self.max_positions = min(self.max_positions, num_positions)
        return checked(table, num_positions, num_rotated), num_rotated

    def _attention(self, mixer: AttentionMixer) -> Struct:
        keys, values = self._views(mixer.slot)
        heads = mixer.num_heads
        require_fit(mixer.rope.shape[1] <= keys.width and heads % keys.heads == 0)
        query_width = keys.width + values.width if mixer.has_output_gate else keys.width
        qkv_width = heads * query_width + keys.heads * (keys.width + values.width)
        qk_norms = [norm_fields(norm, keys.width) for norm in mixer.qk_norms]
        query_norm, key_norm = qk_norms or (NO_NORM, NO_NORM)
        return Struct(
            _projection_fields(mixer.qkv_proj, qkv_width, self._hidden),
            weights_of(mixer.o_proj, self._hidden, heads * values.width),
            (query_norm, key_norm),
            self._rope_fields(mixer.rope),
            self._paged_cache_fields(mixer.slot),
            None if mixer.sinks is None else checked(mixer.sinks, heads),
            (heads, mixer.has_output_gate),
            (float(mixer.scale), float(mixer.value_scale), float(mixer.output_scale)),
        )

    def _latent(self, mixer: LatentMixer) -> Struct:
        into, out_of = mixer.into_latent, mixer.out_of_latent
        assert isinstance(into, NativeHeadLinear)
        assert isinstance(out_of, NativeHeadLinear)
        keys, values = self._views(mixer.slot)
        heads = len(into.layers)
        rank = values.width
        nope_dim = into.layers[0].depth
        rotary_dim = mixer.rope.shape[1]
        value_dim = out_of.layers[0].columns
        require_fit(keys.heads == 1 and keys.width == rank + rotary_dim)
        require_fit(len(out_of.layers) == heads)
        query_depth = self._hidden
        low_rank: Fields = (NO_PROJECTION, NO_NORM)
        if mixer.low_rank_query:
            q_a_proj, q_a_norm = mixer.low_rank_query
            query_depth = len(q_a_norm.weight)
            q_a_fields = _projection_fields(q_a_proj, query_depth, self._hidden)
            low_rank = (q_a_fields, norm_fields(q_a_norm, query_depth))
        return Struct(
            low_rank,
            _projection_fields(mixer.q_proj, heads * (nope_dim + rotary_dim), query_depth),
            _projection_fields(mixer.kv_a_proj, keys.width, self._hidden),
            norm_fields(mixer.latent_norm, rank),
            Struct(*(weights_of(layer, rank, nope_dim) for layer in into.layers)),
            Struct(*(weights_of(layer, value_dim, rank) for layer in out_of.layers)),
            weights_of(mixer.o_proj, self._hidden, heads * value_dim),
            self._rope_fields(mixer.rope),
            self._paged_cache_fields(mixer.slot),
            (heads, mixer.is_interleaved, float(mixer.scale)),
        )

    def _delta_net(self, mixer: DeltaMixer) -> Struct:
        *conv_states, state = (self._views(slot)[0] for slot in mixer.slots)
        of_queries, of_keys, of_values = mixer.conv_weights
        _, key_heads, key_dim = of_keys.shape
        _, heads, value_dim = of_values.shape
        require_fit(of_queries.shape == of_keys.shape and heads % key_heads == 0)
        require_fit((state.heads, state.width) == (heads, key_dim * value_dim))
        convolutions = []
        for weight, conv_state in zip(mixer.conv_weights, conv_states, strict=True):
            taps, own_heads, dim = weight.shape
            require_fit((conv_state.heads, conv_state.width) == (own_heads, (taps - 1) * dim))
            convolutions.append((checked(weight, *weight.shape), conv_state.address, taps, dim))
        self.num_state_slots = state.num_pages
        in_width = 2 * (key_heads * key_dim + heads * value_dim + heads)
        query_norm, key_norm = mixer.qk_norms
        return Struct(
            _projection_fields(mixer.in_proj, in_width, self._hidden),
            weights_of(mixer.out_proj, self._hidden, heads * value_dim),
            *convolutions,
            norm_fields(query_norm, key_dim),
            norm_fields(key_norm, key_dim),
            norm_fields(mixer.output_norm, value_dim),
            state.address,
            checked(mixer.decay_rates, heads),
            checked(mixer.dt_bias, heads),
        )
