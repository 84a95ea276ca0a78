"""The `triton` back end. Matrix products and recurrences stay torch's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pdmesh.kernels.base import Attention, Linear, RefillableAttention, Table
from pdmesh.kernels.gpu import rowwise, staging
from pdmesh.kernels.gpu.attention import TritonAttention
from pdmesh.kernels.gpu.launch import Launch, run
from pdmesh.kernels.matrix import Matrix
from pdmesh.kernels.reference import TorchKernels
from pdmesh.kv.spans import Span
from pdmesh.kv.views import Copy

GATE_DIMS = 1024


class TritonKernels(TorchKernels):
    name = "triton"
    launch: Launch = staticmethod(run)

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Table:
        """Wider floats are narrowed once, here, and not at every step."""
        if isinstance(weight, Tensor) and weight.element_size() >= self.dtype.itemsize:
            weight = weight.to(self.dtype)
        return super().linear(weight, bias)

    def gated_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        both, width = self.linear(weight, bias), weight.shape[0] // 2

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out, grid = x.new_empty((len(x), width)), (len(x), cdiv(width, GATE_DIMS))
            self.launch(rowwise.gate, grid, both(x), out, width, DIMS=GATE_DIMS)
            return out if residual is None else out + residual

        return apply

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x, width = x.contiguous(), x.shape[-1]
        if weight.shape != (width,):
            raise ValueError(f"expected a weight of {width}, found {tuple(weight.shape)}")
        out, grid = torch.empty_like(x), (x.numel() // width,)
        values = x, weight, out, float(epsilon), width
        self.launch(rowwise.rms_norm, grid, *values, DIMS=next_power_of_2(width))
        return out

    def rotate(self, x: Tensor, cos_sin: Tensor) -> None:
        (rows, heads, width), pairs = x.shape, cos_sin.shape[1] // 2
        if x.stride(2) != 1 or len(cos_sin) != rows or 2 * pairs > width:
            raise ValueError(f"can't rotate {tuple(x.shape)} by {tuple(cos_sin.shape)}")
        self.launch(
            rowwise.rotate,
            (rows,),
            *(x, cos_sin.contiguous(), *x.stride()[:2], heads, pairs),
            HEADS=next_power_of_2(heads),
            PAIRS=next_power_of_2(pairs),
        )

    def attention(self, spans: Sequence[Span], page_size: int) -> Attention:
        return TritonAttention(self.launch, spans, page_size)

    def refillable_attention(self, rows: int, page_size: int, pages: int) -> RefillableAttention:
        return TritonAttention(self.launch, [Span(0, 1, ())] * rows, page_size, pages)

    def copy_tokens(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            staging.copy(self.launch, *copy)
