"""Moves a transformers model's linear layers, embeddings and experts to pdmesh's kernels.

A module stays in its place, with its attributes. It loses its weights, and gets a new `forward`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pdmesh.kernels.base import EmbeddingTable, Kernels
from pdmesh.kernels.experts import Experts, GatedMlp
from pdmesh.kernels.matrix import Matrix
from pdmesh.kernels.quantise import for_vocabulary, quantise
from pdmesh.kernels.reference.experts import TorchExperts
from pdmesh.layers.experts import load_experts
from pdmesh.models.transformers.patterns import (
    MLP_LAYERS,
    RmsNorm,
    as_rms_norm,
    has_gated_experts,
    is_gated_mlp,
)

Forward = Callable[..., Tensor]

QKV_LAYERS = ("q_proj", "k_proj", "v_proj")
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


def _expert_layer(module: Any, name: str, expert_id: int) -> tuple[Tensor, Tensor | None]:
    """Returns one expert's [out, in] weight of this name, and its bias."""
    weight = getattr(module, name).data[expert_id]
    bias = getattr(module, f"{name}_bias").data[expert_id] if module.has_bias else None
    return weight.T if module.is_transposed else weight, bias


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


def _are_alike(layers: list[nn.Linear]) -> bool:
    return len({(each.in_features, each.bias is None, each.weight.dtype) for each in layers}) == 1


def _joined_bias(layers: list[nn.Linear]) -> Tensor | None:
    return None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])


class _FusedLayers:
    """Computes several layers in one call, for a model that gives them one input in turn."""

    def __init__(self, fused: Forward, widths: list[int]) -> None:
        self._fused = fused
        self._widths = widths
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._unread:
            self._unread = dict(enumerate(self._fused(x).split_with_sizes(self._widths, -1)))
        out = self._unread.pop(index)
        self._input = x if self._unread else None
        return out.contiguous()


class KernelLayers:
    def __init__(
        self, model: PreTrainedModel, names: Iterable[str], kernels: Kernels, weight_dtype: str
    ) -> None:
        """`names` are the modules that `suits` accepts, and that may lose their weights."""
        self._kernels = kernels
        self._weight_dtype = weight_dtype
        self._lm_head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
        self._names = {model.get_submodule(name): name for name in names}
        self._tables: dict[Tensor, EmbeddingTable] = {}
        """The embeddings by their weights, so that a tied LM head is stored once."""

    def take_over(self, module: nn.Module) -> None:
        """Moves the module to the kernels, if it can. A parent must come before its children."""
        parts: Sequence[nn.Module] = [module]
        if module in self._names:
            module.forward = self._forward_of(module)
        elif (layers := self._own_layers(module, MLP_LAYERS)) and is_gated_mlp(module):
            parts = layers
            module.forward = self._gated_mlp(*layers)
        elif (layers := self._own_layers(module, QKV_LAYERS)) and _are_alike(layers):
            parts = layers
            self._fuse(layers)
        elif self._kernels.dtype is torch.float32 and (norm := as_rms_norm(module)):
            # In 16 bits, models differ in where they round. And other code may read the weight.
            module.forward = self._norm(norm)
            parts = []
        else:
            return
        for part in parts:
            self._names.pop(part, None)
            for weight_name, _ in list(part.named_parameters(recurse=False)):
                delattr(part, weight_name)

    def _forward_of(self, module: Any) -> Forward:
        if _is_experts(module):
            return self._experts(module)
        if _is_embedding(module):
            return self._embedding(module)
        return self._on_any_input(self._linear(module))

    def _linear(self, module: Any) -> EmbeddingTable:
        if module.bias is None and module.weight in self._tables:
            return self._tables[module.weight]
        if self._names[module].rpartition(".")[2] in ROUTER_NAMES:
            return self._kernels.unrounded_linear(_matrix(module), module.bias)
        make = self._vocabulary_layer if module is self._lm_head else self._layer
        return make(_matrix(module), module.bias)

    def _rounded(self, weight: Tensor) -> Matrix:
        return quantise(weight, self._weight_dtype)

    def _layer(self, weight: Tensor, bias: Tensor | None) -> EmbeddingTable:
        return self._kernels.linear(self._rounded(weight), bias)

    def _vocabulary_layer(self, weight: Tensor, bias: Tensor | None) -> EmbeddingTable:
        return self._kernels.linear(quantise(weight, for_vocabulary(self._weight_dtype)), bias)

    def _on_any_input(self, function: Callable[[Tensor], Tensor]) -> Forward:
        """The kernels take only contiguous tensors in the compute type."""
        dtype = self._kernels.dtype
        return lambda x: function(
            x if x.dtype is dtype and x.is_contiguous() else x.to(dtype).contiguous()
        )

    def _own_layers(self, module: nn.Module, names: Iterable[str]) -> list[nn.Linear]:
        """Returns these children, or none unless all are linear layers that the kernels get."""
        layers: list[Any] = [getattr(module, name, None) for name in names]
        are_own = all(isinstance(each, nn.Linear) and each in self._names for each in layers)
        return layers if are_own else []

    def _fuse(self, layers: list[nn.Linear]) -> None:
        joined = self._layer(torch.cat([layer.weight for layer in layers]), _joined_bias(layers))
        fused = _FusedLayers(self._on_any_input(joined), [layer.out_features for layer in layers])
        for index, layer in enumerate(layers):
            layer.forward = partial(fused.output, index)  # type: ignore[method-assign]

    def _gated_mlp(self, gate: nn.Linear, up: nn.Linear, down: nn.Linear) -> Forward:
        gate_up_proj = self._kernels.gated_linear(
            self._rounded(gate.weight), self._rounded(up.weight), _joined_bias([gate, up])
        )
        down_proj = self._layer(down.weight, down.bias)
        return self._on_any_input(lambda x: down_proj(gate_up_proj(x)))

    def _norm(self, norm: RmsNorm) -> Forward:
        kernels = self._kernels
        weight = norm.weight.to(kernels.device)
        return lambda x: kernels.rms_norm(x, weight, norm.epsilon)

    def _embedding(self, module: Any) -> Forward:
        table = self._tables[module.weight] = self._vocabulary_layer(module.weight, None)

        def forward(ids: Tensor) -> Tensor:
            rows = table.rows(ids.flatten()).view(*ids.shape, -1)
            return rows * module.embed_scale if hasattr(module, "embed_scale") else rows

        return forward

    def _experts(self, module: Any) -> Forward:
        make = self._gated_experts if has_gated_experts(module) else self._other_experts
        experts = make(module)

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            weights = top_k_weights.to(hidden_states.dtype)
            return experts(hidden_states.contiguous(), top_k_index, weights)

        return forward

    def _gated_experts(self, module: Any) -> Experts:
        def load(expert_id: int) -> GatedMlp:
            weight, bias = _expert_layer(module, "gate_up_proj", expert_id)
            gate, up = map(self._rounded, weight.chunk(2))
            down_proj = self._layer(*_expert_layer(module, "down_proj", expert_id))
            return GatedMlp(self._kernels.gated_linear(gate, up, bias), down_proj)

        down_weight, _ = _expert_layer(module, "down_proj", 0)
        by_id = load_experts(load, range(len(module.down_proj)))
        return self._kernels.experts(by_id, hidden_size=len(down_weight), num_experts=len(by_id))

    def _other_experts(self, module: Any) -> Experts:
        """The activation stays in torch, between two kernel calls for each expert."""
        first_name = "gate_up_proj" if module.has_gate else "up_proj"
        activation = module._apply_gate if module.has_gate else module.act_fn

        def load(expert_id: int) -> Forward:
            first = self._layer(*_expert_layer(module, first_name, expert_id))
            down = self._layer(*_expert_layer(module, "down_proj", expert_id))
            return lambda x: down(activation(first(x)).contiguous())

        return TorchExperts(load_experts(load, range(len(module.down_proj))))
