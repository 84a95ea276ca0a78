"""Reads the states of a gated delta net, the recurrent layer of Qwen3.5.

vLLM keeps one convolution state with the channels of Q, K and V, and one state of the recurrence.
pdmesh has a cache group for each of the four, so that each splits over ranks by its own heads.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from pdmesh.integrations.vllm.cache import LayerCache
from pdmesh.integrations.vllm.probe import SCRATCH_BLOCK, Axis, ItemOrder, UnknownOrderError
from pdmesh.kv.geometry import CacheGroup, GroupKind, KvDtype
from pdmesh.kv.views import dtype_name

SUPPORTED_LAYER = "QwenGatedDeltaNetAttention"
CLOSED_GATE = -100.0
"""With this input to both gates, a token neither decays the state nor adds to it."""


def obstacle(module: Any, spec: Any) -> str | None:
    """Says what the layer's state is, if pdmesh can't hand it off."""
    if type(module).__name__ != SUPPORTED_LAYER:
        return f"the recurrent state of a {type(module).__name__}"
    if spec.num_speculative_blocks or spec.num_prefill_checkpoint_blocks:
        return "a recurrent state with blocks for speculation or checkpoints"
    return None


def can_probe(module: Any) -> bool:
    """Elsewhere each head's state is moved as it lies, and only to the same kind of device."""
    return bool(module.kv_cache[0].is_cpu)


def read_states(config: Any, module: Any, vllm_group: int, rank: int) -> list[LayerCache]:
    conv, ssm = module.kv_cache
    if is_conv_state_dim_first():
        conv = conv.transpose(1, 2)  # It is now [block, token, channel].
    key_shape = module.num_k_heads, module.head_k_dim
    value_shape = module.num_v_heads, module.head_v_dim
    caches: list[LayerCache] = []

    def add(tensor: Tensor, num_heads: int, offset: int, stride: int, dims: list[Axis]) -> None:
        dtype = KvDtype(dtype_name(tensor.dtype))
        width = dims[0].size * dims[1].size
        whole = CacheGroup(1, num_heads, width, 0, kind=GroupKind.STATE, dtype=dtype)
        shape = whole.on_rank(rank, module.tp_size)
        heads = Axis(shape.num_heads, stride)
        order = ItemOrder(offset, tensor.stride(0), (Axis(1, 0),), heads, tuple(dims))
        caches.append(
            LayerCache(shape, dtype, vllm_group, 1, tensor, [order], place_in_layer=len(caches))
        )

    _, token_stride, channel_stride = conv.stride()
    offset = 0
    for num_heads, dim in (key_shape, key_shape, value_shape):
        dims = [Axis(conv.shape[1], token_stride), Axis(dim, channel_stride)]
        add(conv, num_heads, offset, dim * channel_stride, dims)
        offset += num_heads // module.tp_size * dim * channel_stride

    key_dim, value_dim = module.head_k_dim, module.head_v_dim
    if can_probe(module) and _keys_are_outermost(config, module, conv, ssm):
        dims = [Axis(key_dim, value_dim), Axis(value_dim, 1)]
    else:
        dims = [Axis(key_dim, 1), Axis(value_dim, key_dim)]
    add(ssm, module.num_v_heads, 0, ssm.stride(1), dims)
    return caches


def _keys_are_outermost(config: Any, module: Any, conv: Tensor, ssm: Tensor) -> bool:
    """Runs one token on a state that has only its second element, and sees which value dim hears.

    It also checks that the convolution state is the last inputs, oldest first.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(conv.shape[1] + 1, conv.shape[2], generator=generator).to(conv.dtype)
    conv[SCRATCH_BLOCK] = inputs[:-1]
    ssm[SCRATCH_BLOCK] = 0
    ssm[SCRATCH_BLOCK, :, 0, 1] = 1
    loudest = _decode_one_token(config, module, inputs[-1:]).abs().sum((0, 1)).argmax()
    keeps_inputs = torch.equal(conv[SCRATCH_BLOCK], inputs[1:])
    conv[SCRATCH_BLOCK] = 0
    ssm[SCRATCH_BLOCK] = 0
    if not keeps_inputs or loudest > 1:
        raise UnknownOrderError("a test token didn't leave the states that it should")
    return bool(loudest == 1)


def _decode_one_token(config: Any, module: Any, inputs: Tensor) -> Tensor:
    """Returns the recurrence's output, as [token, head, value dim]."""
    num_heads = module.num_v_heads // module.tp_size
    gate = inputs.new_full((1, num_heads), CLOSED_GATE)
    output = inputs.new_zeros(1, num_heads, module.head_v_dim)
    metadata = GDNAttentionMetadata(
        num_prefills=0,
        num_prefill_tokens=0,
        num_decodes=1,
        num_decode_tokens=1,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=1,
        non_spec_query_start_loc=torch.tensor([0, 1], dtype=torch.int32),
        non_spec_state_indices_tensor=torch.tensor([SCRATCH_BLOCK], dtype=torch.int32),
    )
    with set_forward_context({module.prefix: metadata}, config):
        torch.ops.vllm.cpu_gdn_attention_core(inputs.clone(), gate, gate, output, module.prefix)
    return output.float()
