"""The `triton` back end. Products with unquantised weights stay torch's."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pdmesh.kernels.base import (
    Attention,
    EmbeddingTable,
    Linear,
    Recurrence,
    RefillableAttention,
    RefillableRecurrence,
)
from pdmesh.kernels.experts import Experts, GatedMlp, Router, Routing
from pdmesh.kernels.gpu import rowwise, staging
from pdmesh.kernels.gpu.attention import TritonAttention
from pdmesh.kernels.gpu.experts import TritonExperts, TritonRouter
from pdmesh.kernels.gpu.launch import Launch, run
from pdmesh.kernels.gpu.linear import TritonLinear
from pdmesh.kernels.gpu.recurrence import RefillableTritonRecurrence, TritonRecurrence
from pdmesh.kernels.matrix import Matrix, as_floats, stacked
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kernels.reference.linear import TorchLinear
from pdmesh.kv.spans import Segment, TokenSpan
from pdmesh.kv.views import Copy

GATE_DIMS = 1024
"""One program of a gate's kernel takes this many elements of a row."""


class TritonKernels(TorchKernels):
    name = "triton"
    launch: Launch = staticmethod(run)

    def narrowed(self, weight: Matrix) -> Matrix:
        """Wider floats are narrowed once, as they load, and not at every step."""
        if isinstance(weight, Tensor) and weight.element_size() >= self.dtype.itemsize:
            return weight.to(self.dtype)
        return weight

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> EmbeddingTable:
        return TritonLinear(self, weight, bias)

    def gated_linear(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        return TritonLinear(self, stacked([gate, up]), bias, is_gated=True)

    def head_linear(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        kept = as_floats(self.narrowed(weight)).to(self.device, copy=True).contiguous()
        self.count_weight_bytes(kept.nbytes)

        def apply(x: Tensor) -> Tensor:
            out = x.new_empty((len(x), *kept.shape[:2]))
            torch.bmm(x.transpose(0, 1), kept.to(x.dtype).mT, out=out.transpose(0, 1))
            return out

        return apply

    def router(self, weight: Tensor, routing: Routing) -> Router:
        return TritonRouter(self, TorchLinear(self, weight.float(), None), routing)

    def experts(self, by_id: Mapping[int, GatedMlp], hidden_size: int, num_experts: int) -> Experts:
        if not by_id:
            return lambda x, expert_ids, weights: torch.zeros_like(x)
        return TritonExperts(self, by_id, num_experts)

    def silu_gate(self, gate_and_up: Tensor) -> Tensor:
        """Takes a contiguous tensor. It multiplies silu of each row's first half by the second."""
        width = gate_and_up.shape[-1] // 2
        out = gate_and_up.new_empty((*gate_and_up.shape[:-1], width))
        grid = (out.numel() // width, cdiv(width, GATE_DIMS))
        self.launch(rowwise.silu_gate, grid, gate_and_up, out, width, DIMS=GATE_DIMS)
        return out

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        x = x.contiguous()
        rows, width = x.shape
        gate = gate.expand(rows, width)
        out = torch.empty_like(x)
        grid = (rows, cdiv(width, GATE_DIMS))
        self.launch(rowwise.sigmoid_gate, grid, x, gate, out, *gate.stride(), width, DIMS=GATE_DIMS)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        width = x.shape[-1]
        if weight.shape != (width,):
            raise ValueError(f"expected a weight of {width}, found {tuple(weight.shape)}")
        out = x.new_empty(x.shape)
        # A part of a fused projection is read where it is.
        if x.is_contiguous() or x.dim() != 3 or x.stride(2) != 1:
            x = x.contiguous().view(-1, 1, width)
        rows, heads, _ = x.shape
        self.launch(
            rowwise.rms_norm,
            (rows * heads,),
            x,
            weight,
            out,
            float(epsilon),
            x.stride(0),
            x.stride(1),
            heads,
            width,
            DIMS=next_power_of_2(width),
        )
        return out

    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        rows, heads, width = x.shape
        pairs = cos_sin.shape[1] // 2
        if x.stride(2) != 1 or len(cos_sin) != rows or 2 * pairs > width:
            raise ValueError(f"can't rotate {tuple(x.shape)} by {tuple(cos_sin.shape)}")
        self.launch(
            rowwise.rotate,
            (rows,),
            x,
            cos_sin.contiguous(),
            x.stride(0),
            x.stride(1),
            heads,
            pairs,
            HEADS=next_power_of_2(heads),
            PAIRS=next_power_of_2(pairs),
        )

    def attention(self, spans: Sequence[TokenSpan], page_size: int) -> Attention:
        return TritonAttention(self.launch, spans, page_size)

    def refillable_attention(
        self, rows: int, page_size: int, pages: int, span_rows: int
    ) -> RefillableAttention:
        padding = [TokenSpan(start=0, end=1, pages=())] * rows
        return TritonAttention(self.launch, padding, page_size, pages, span_rows)

    def recurrence(self, segments: Sequence[Segment]) -> Recurrence:
        return TritonRecurrence(self.launch, segments, self.device)

    def refillable_recurrence(self, rows: int, num_slots: int) -> RefillableRecurrence:
        return RefillableTritonRecurrence(self.launch, rows, num_slots, self.device)

    def copy_tokens(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            staging.copy(self.launch, *copy)
