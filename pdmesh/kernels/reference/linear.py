"""A linear layer in plain torch. It widens a narrow weight at every use, a slice at a time."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from pdmesh.kernels.base import Kernels
from pdmesh.kernels.matrix import Matrix, Quantised, unpack_nibbles

CPU_CONVERT_ELEMENTS = 1 << 20
"""Weights of another type are converted in slices of this size, which stay in the CPU's cache."""
GPU_CONVERT_ELEMENTS = 64 << 20


class TorchLinear:
    def __init__(
        self, kernels: Kernels, weight: Matrix, bias: Tensor | None, is_gated: bool = False
    ) -> None:
        """If the layer `is_gated`, `weight` has the rows of the gate and then those of up."""

        def keep(x: Tensor) -> Tensor:
            kernels.count_weight_bytes(x.nbytes)
            return x.to(kernels.device, copy=True, memory_format=torch.contiguous_format)

        self._dtype = kernels.dtype
        self.shape = weight.shape
        self.weight: Matrix
        """Here each byte holds a pair of 4-bit codes, with the first in its low bits."""
        if isinstance(weight, Quantised):
            codes = weight.codes
            if weight.bits == 4:
                codes = functional.pad(codes, (0, codes.shape[1] % 2))
                codes = codes[:, ::2] & 0xF | codes[:, 1::2] << 4
            self.weight = replace(
                weight,
                codes=keep(codes),
                scales=keep(weight.scales),
                row_scales=keep(weight.row_scales),
            )
        else:
            self.weight = keep(weight)
        self.bias = None if bias is None else keep(bias.to(kernels.dtype))
        self.is_gated = is_gated

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(self.weight, Tensor) and self.weight.dtype == x.dtype:
            out = functional.linear(x, self.weight)
        else:
            slice_elements = CPU_CONVERT_ELEMENTS if x.is_cpu else GPU_CONVERT_ELEMENTS
            slice_rows = max(1, slice_elements // x.shape[-1])
            starts = range(0, self.shape[0], slice_rows)
            slices = (self.rows(slice(start, start + slice_rows)) for start in starts)
            out = torch.cat([functional.linear(x, rows) for rows in slices], dim=-1)
        if self.bias is not None:
            out += self.bias
        if self.is_gated:
            out = self._gate(out)
        return out if residual is None else out + residual

    def _gate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rows(self, ids: Tensor | slice) -> Tensor:
        weight = self.weight
        if isinstance(weight, Tensor):
            return weight[ids].to(self._dtype)
        codes = weight.codes[ids]
        if weight.bits == 4:
            codes = unpack_nibbles(codes)[:, : self.shape[1]]
        part = replace(
            weight, codes=codes, scales=weight.scales[ids], row_scales=weight.row_scales[ids]
        )
        return part.dequantise().to(self._dtype)
