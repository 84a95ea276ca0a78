"""Reads what each of a rank's layers caches, and refuses the kinds that pdmesh can't hand off.

vLLM has no public way to ask where an element lies. So this file and states.py use the layers
themselves: `static_forward_context` and the kernels that store KV.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.v1 import kv_cache_interface as specs

from pdmesh.errors import StartupError
from pdmesh.integrations.vllm import states
from pdmesh.integrations.vllm.cache import LayerCache
from pdmesh.integrations.vllm.probe import (
    ItemOrder,
    ProbedLayer,
    UnknownOrderError,
    check_order,
    find_order,
)
from pdmesh.kv.geometry import CacheGroup, GroupKind, KvDtype
from pdmesh.kv.views import TORCH_DTYPES

KV_DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
PLAIN_SPECS = (specs.FullAttentionSpec, specs.SlidingWindowSpec, specs.MLAAttentionSpec)
"""Their subclasses keep other tokens, or more than a key and a value for each."""


class LayerReader:
    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        self._config = config
        self._kv_cache_config = kv_cache_config
        self._modules = config.compilation_config.static_forward_context
        self._rank = get_tensor_model_parallel_rank()
        self._num_ranks = config.parallel_config.tensor_parallel_size
        self._orders: dict[tuple[object, ...], list[ItemOrder]] = {}
        self.back_ends: set[str] = set()
        self.has_opaque_states = False

    @torch.inference_mode()
    def read(self, tensors: Mapping[str, Tensor]) -> list[LayerCache]:
        """Returns the caches in the model's order. No request may have run yet."""
        places = {
            name: (index, group.kv_cache_spec)
            for index, group in enumerate(self._kv_cache_config.kv_cache_groups)
            for name in group.layer_names
        }
        caches = []
        for name in sorted(places, key=_numbers_in):
            vllm_group, spec = places[name]
            module = self._modules[name]
            if getattr(module, "kv_sharing_target_layer_name", None):
                continue  # It reads another layer's cache.
            if isinstance(spec, specs.UniformTypeKVCacheSpecs):
                spec = spec.kv_cache_specs[name]
            try:
                caches += self._read_layer(module, spec, vllm_group, tensors.get(name))
            except UnknownOrderError as error:
                raise StartupError(
                    f"vLLM's {module.get_attn_backend().get_name()} keeps {name} in an unknown "
                    f"order: {error}; try another --attention-backend in engine_args"
                ) from None
            except _UnsupportedError as error:
                message = f"pdmesh can't hand off vLLM's cache for {name}: it is {error}"
                raise StartupError(message) from None
        return caches

    def _read_layer(
        self, module: Any, spec: Any, vllm_group: int, tensor: Tensor | None
    ) -> list[LayerCache]:
        if type(spec) is specs.MambaSpec:
            if reason := states.obstacle(module, spec):
                raise _UnsupportedError(reason)
            self.has_opaque_states = not states.can_probe(module)
            return states.read_states(self._config, module, vllm_group, self._rank)
        if type(spec) not in PLAIN_SPECS or tensor is None:
            raise _UnsupportedError(f"a {type(spec).__name__}")
        if not hasattr(getattr(module, "impl", None), "do_kv_cache_update"):
            raise _UnsupportedError(f"kept by a {type(module).__name__}, which can't be probed")
        self.back_ends.add(module.get_attn_backend().get_name().lower())
        return [self._read_attention(module, spec, vllm_group, tensor)]

    def _read_attention(
        self, module: Any, spec: Any, vllm_group: int, tensor: Tensor
    ) -> LayerCache:
        dtype = _kv_dtype(module, spec)
        scales = [1.0, 1.0]
        if dtype is KvDtype.FP8_E4M3:
            scales = [float(module._k_scale), float(module._v_scale)]
            tensor = tensor.view(torch.uint8)
        shape = self._shape(module, spec)

        def store(items: list[Tensor], slots: Tensor) -> None:
            model_dtype = self._config.model_config.dtype
            given = [(x * scale).to(model_dtype) for x, scale in zip(items, scales, strict=False)]
            _store(module, shape, given, slots)

        num_blocks = self._kv_cache_config.num_blocks
        probed = ProbedLayer(
            tensor, num_blocks, spec.block_size, shape.num_heads, shape.stored_dims, store
        )
        kind = type(module.impl), shape, tensor.shape, tensor.stride()
        if kind not in self._orders:
            self._orders[kind] = find_order(probed)
        orders = self._orders[kind]
        check_order(probed, orders)
        dim_order = _latent_dim_order(shape, tensor.device)
        return LayerCache(
            shape, dtype, vllm_group, spec.block_size, tensor, orders, scales, dim_order
        )

    def _shape(self, module: Any, spec: Any) -> CacheGroup:
        if type(spec) is specs.MLAAttentionSpec:
            return CacheGroup(1, 1, spec.head_size, module.kv_lora_rank, kind=GroupKind.LATENT)
        # Under any other spec vLLM keeps and caches every block, even if the layer has a window.
        window = spec.sliding_window if type(spec) is specs.SlidingWindowSpec else 0
        if window and spec.extra_retained_tokens:
            raise _UnsupportedError("a window that keeps extra tokens for a draft model")
        whole = CacheGroup(1, self._total_heads(spec), spec.head_size, spec.head_size_v, window)
        return whole.on_rank(self._rank, self._num_ranks)

    def _total_heads(self, spec: Any) -> int:
        """A rank with one head may share it, but that is known only if all layers have as many.

        Otherwise each rank's head counts as its own, so that only equal parallelism pairs.
        """
        model = self._config.model_config
        counts = [
            key
            for key in model.hf_text_config.to_dict()
            if re.search("(kv|key_value)_heads|per_layer|block_configs", key)
        ]
        if spec.num_kv_heads == 1 and len(counts) <= 1:
            return int(min(self._num_ranks, model.get_total_num_kv_heads()))
        return int(spec.num_kv_heads * self._num_ranks)


class _UnsupportedError(Exception):
    """Its text says what the cache is."""


def _numbers_in(layer_name: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\d+", layer_name)], layer_name


def _kv_dtype(module: Any, spec: Any) -> KvDtype:
    if spec.tokens_per_state != 1 or getattr(spec, "is_index_group_leader", False):
        raise _UnsupportedError("compressed or sparse")
    if spec.kv_quant_mode == specs.KVQuantMode.NONE and spec.dtype in KV_DTYPES:
        return KV_DTYPES[spec.dtype]
    if module.kv_cache_dtype not in ("fp8", "fp8_e4m3"):
        raise _UnsupportedError(f"of the type {module.kv_cache_dtype}; see --kv-cache-dtype")
    if module._k_scale.numel() > 1:
        raise _UnsupportedError("fp8 with a scale for each head; see --kv-cache-dtype")
    return KvDtype.FP8_E4M3


def _store(module: Any, shape: CacheGroup, items: list[Tensor], slots: Tensor) -> None:
    if shape.kind is GroupKind.LATENT:
        latent, rotated = items[0].tensor_split([shape.value_dim], 2)
        arguments = module.kv_cache, slots, module.kv_cache_dtype, module._k_scale
        module.impl.do_kv_cache_update(latent[:, 0].contiguous(), rotated.contiguous(), *arguments)
    else:
        module.impl.do_kv_cache_update(module, *items, module.kv_cache, slots)


def _latent_dim_order(shape: CacheGroup, device: torch.device) -> Tensor | None:
    """vLLM keeps the two dims of a rotated pair together, and pdmesh parts them into halves."""
    if shape.kind is not GroupKind.LATENT:
        return None
    dims = torch.arange(shape.key_dim, device=device)
    latent, rotated = dims.tensor_split([shape.value_dim])
    return torch.cat([latent, rotated[::2], rotated[1::2]])
