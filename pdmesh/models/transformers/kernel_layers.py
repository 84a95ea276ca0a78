"""Moves a transformers model's linear layers, embeddings and experts to pdmesh's kernels.

A module stays in its place, with its attributes. It loses its weights, and gets a new `forward`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pdmesh.kernels.base import EmbeddingTable, Kernels
from pdmesh.kernels.matrix import to_int8
from pdmesh.layers.experts import Expert, load_experts, run_experts

Forward = Callable[..., Tensor]

ROUTER_NAMES = ("gate", "router")
"""A rounding in a router would change which experts a token uses."""


def _is_linear(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own may do anything. Falcon's only multiplies."""
    kind = type(module)
    return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"


def _is_embedding(module: nn.Module) -> bool:
    """A subclass with an `embed_scale` multiplies the rows by that."""
    is_known = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
    return isinstance(module, nn.Embedding) and is_known and module.max_norm is None


def _is_experts(module: nn.Module) -> bool:
    """transformers' `use_experts_implementation` gives a module these attributes."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", True)


def suits(module: nn.Module) -> bool:
    return _is_linear(module) or _is_embedding(module) or _is_experts(module)


def _matrix(module: Any) -> Tensor:
    """Returns a linear layer's or an embedding's weight, as [out, in]."""
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


def zero_forward(module: nn.Module) -> Forward:
    """Returns a `forward` that reads no weights, and gives zeros of the right shape."""
    if _is_experts(module):
        return lambda hidden_states, *_, **__: torch.zeros_like(hidden_states)
    num_rows, num_columns = _matrix(module).shape
    if _is_linear(module):
        return lambda x: x.new_zeros((*x.shape[:-1], num_rows))

    def look_up(ids: Tensor) -> Tensor:
        if not 0 <= ids.min() <= ids.max() < num_rows:
            raise IndexError(f"an embedding of {num_rows} rows is asked for row {int(ids.max())}")
        return torch.zeros((*ids.shape, num_columns))

    return look_up


class KernelLayers:
    def __init__(self, kernels: Kernels, in_int8: bool) -> None:
        self._kernels = kernels
        self._in_int8 = in_int8
        self._tables: dict[Tensor, EmbeddingTable] = {}
        """The embeddings by their weights, so that a tied LM head is stored once."""

    def take_over(self, name: str, module: nn.Module) -> None:
        if _is_experts(module):
            module.forward = self._experts(module)
        elif _is_linear(module):
            module.forward = self._linear(module, name.rpartition(".")[2] in ROUTER_NAMES)
        else:
            module.forward = self._embedding(module)
        for weight_name, _ in list(module.named_parameters(recurse=False)):
            delattr(module, weight_name)

    def _layer(self, weight: Tensor, bias: Tensor | None, is_exact: bool = False) -> EmbeddingTable:
        rounds = self._in_int8 and not is_exact
        return self._kernels.linear(to_int8(weight) if rounds else weight, bias)

    def _linear(self, module: Any, is_router: bool) -> Forward:
        tied = self._tables.get(module.weight) if module.bias is None else None
        layer = tied or self._layer(_matrix(module), module.bias, is_exact=is_router)
        dtype = self._kernels.dtype

        def forward(x: Tensor) -> Tensor:
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            out = layer(rows if rows.dtype is dtype else rows.to(dtype))
            return out.view(*x.shape[:-1], out.shape[1])

        return forward

    def _embedding(self, module: Any) -> Forward:
        table = self._tables[module.weight] = self._layer(module.weight, None)

        def forward(ids: Tensor) -> Tensor:
            rows = table.rows(ids.flatten()).view(*ids.shape, -1)
            return rows * module.embed_scale if hasattr(module, "embed_scale") else rows

        return forward

    def _experts(self, module: Any) -> Forward:
        first_name = "gate_up_proj" if module.has_gate else "up_proj"
        activation = module._apply_gate if module.has_gate else module.act_fn

        def projection(name: str, expert_id: int) -> EmbeddingTable:
            weight = getattr(module, name).data[expert_id]
            bias = getattr(module, f"{name}_bias").data[expert_id] if module.has_bias else None
            return self._layer(weight.T if module.is_transposed else weight, bias)

        def load(expert_id: int) -> Expert:
            first = projection(first_name, expert_id)
            down = projection("down_proj", expert_id)
            return lambda x: down(activation(first(x)).contiguous())

        experts = load_experts(load, range(len(module.down_proj)))

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            weights = top_k_weights.to(hidden_states.dtype)
            return run_experts(experts, hidden_states, top_k_index, weights)

        return forward
