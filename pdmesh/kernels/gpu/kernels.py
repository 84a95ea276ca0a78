"""The `triton` back end. Matrix products and recurrences stay torch's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pdmesh.kernels.base import Attention, EmbeddingTable, Linear, RefillableAttention
from pdmesh.kernels.gpu import rowwise, staging
from pdmesh.kernels.gpu.attention import TritonAttention
from pdmesh.kernels.gpu.launch import Launch, run
from pdmesh.kernels.matrix import Matrix, stacked
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.spans import TokenSpan
from pdmesh.kv.views import Copy

GATE_DIMS = 1024
"""One program of the gate kernel takes this many elements of a row."""


class TritonKernels(TorchKernels):
    name = "triton"
    launch: Launch = staticmethod(run)

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> EmbeddingTable:
        """Wider floats are narrowed once, here, and not at every step."""
        if isinstance(weight, Tensor) and weight.element_size() >= self.dtype.itemsize:
            weight = weight.to(self.dtype)
        return super().linear(weight, bias)

    def gated_linear(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        gate_and_up = self.linear(stacked([gate, up]), bias)
        width = gate.shape[0]

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = x.new_empty((*x.shape[:-1], width))
            grid = (out.numel() // width, cdiv(width, GATE_DIMS))
            self.launch(rowwise.gate, grid, gate_and_up(x), out, width, DIMS=GATE_DIMS)
            return out if residual is None else out + residual

        return apply

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        width = x.shape[-1]
        if weight.shape != (width,):
            raise ValueError(f"expected a weight of {width}, found {tuple(weight.shape)}")
        out = torch.empty_like(x)
        grid = (x.numel() // width,)
        dims = next_power_of_2(width)
        self.launch(rowwise.rms_norm, grid, x, weight, out, float(epsilon), width, DIMS=dims)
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

    def refillable_attention(self, rows: int, page_size: int, pages: int) -> RefillableAttention:
        padding = [TokenSpan(start=0, end=1, pages=())] * rows
        return TritonAttention(self.launch, padding, page_size, max_pages=pages)

    def copy_tokens(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            staging.copy(self.launch, *copy)
