"""A linear layer on a GPU. Floats go to torch's product, and quantised weights to Triton's."""

from typing import TYPE_CHECKING

from torch import Tensor

from pdmesh.kernels.gpu.products import MatrixStack, choose_tile
from pdmesh.kernels.matrix import Matrix, Quantised
from pdmesh.kernels.reference.linear import TorchLinear

if TYPE_CHECKING:
    from pdmesh.kernels.gpu.kernels import TritonKernels


class TritonLinear(TorchLinear):
    def __init__(
        self, kernels: "TritonKernels", weight: Matrix, bias: Tensor | None, is_gated: bool = False
    ) -> None:
        super().__init__(kernels, kernels.narrowed(weight), bias, is_gated)
        self._kernels = kernels
        self._quantised = MatrixStack.of([self]) if isinstance(weight, Quantised) else None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._quantised is None:
            return super().__call__(x, residual)
        rows = x.reshape(-1, x.shape[-1])
        if residual is not None:
            residual = residual.reshape(-1, residual.shape[-1])
        tile = choose_tile(len(rows), x.dtype)
        out = self._quantised.multiply(self._kernels.launch, rows, tile, residual=residual)
        return out.view(*x.shape[:-1], out.shape[1])

    def _gate(self, gate_and_up: Tensor) -> Tensor:
        return self._kernels.silu_gate(gate_and_up)
