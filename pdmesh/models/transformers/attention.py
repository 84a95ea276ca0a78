"""The attention and mask functions that transformers calls, through its public registries."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.specs import CacheSlot
from pdmesh.models.refusal import UnsupportedModelError

IMPLEMENTATION = "pdmesh"
OWN_ATTENTION = "it doesn't use transformers' attention interface"


@dataclass(frozen=True)
class Mask:
    """Stands for a mask that is never built. A model that computes with one raises an error."""

    is_visible: Callable[..., Tensor]
    """It takes a sequence, a head, a query's position and a key's position, as tensors."""
    local_size: int | None
    """The size of a window or of a chunk."""


class Attend(Protocol):
    def __call__(
        self, module: nn.Module, qkv: Sequence[Tensor], mask: object, arguments: dict[str, Any]
    ) -> Tensor:
        """Takes [token, head, 1, dim], and returns [token, 1, head, dim]."""


_current: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    return _current.get()(module, (query, key, value), attention_mask, arguments), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size)


def take_over_attention(model: PreTrainedModel) -> None:
    """From now on the model runs only within `attending`."""
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    model.set_attn_implementation(IMPLEMENTATION)
    if model.config.get_text_config(decoder=True)._attn_implementation != IMPLEMENTATION:
        raise UnsupportedModelError(OWN_ATTENTION)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


class PagedAttention:
    """One forward pass's calls of attention. It implements `Attend`.

    The probe has already refused any mask or argument that this would ignore.
    """

    def __init__(self, batch: ForwardBatch, slots: Sequence[CacheSlot]) -> None:
        self._batch = batch
        self._slots = slots
        self.num_calls = 0

    def __call__(
        self, module: nn.Module, qkv: Sequence[Tensor], mask: object, arguments: dict[str, Any]
    ) -> Tensor:
        batch = self._batch
        cache = batch.cache(self._slots[self.num_calls])
        self.num_calls += 1
        dtype = batch.kernels.dtype
        q, k, v = (_as_rows(x, dtype) for x in qkv)
        num_rows, num_heads, head_dim = q.shape
        scale = arguments.get("scaling") or head_dim**-0.5
        sinks = arguments.get("s_aux")
        if sinks is not None:
            sinks = sinks.to(dtype).flatten()
        batch.attention.write(cache, k, v)
        out = batch.attention.attend(cache, q, scale, sinks, arguments.get("softcap") or 0.0)
        return out.view(num_rows, 1, num_heads, -1)


def _as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    rows = x.squeeze(2)
    return rows if rows.dtype is dtype and rows.is_contiguous() else rows.to(dtype).contiguous()
