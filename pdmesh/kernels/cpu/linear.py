"""A linear layer on csrc/linear.h."""

import math
from array import array
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from pdmesh.kernels.cpu.arguments import NULL, Struct, address
from pdmesh.kernels.cpu.packing import Packer
from pdmesh.kernels.cpu.precision import Product
from pdmesh.kernels.matrix import Matrix, Quantised, as_floats, storage


class NativeLinear:
    """A linear layer with `depth` inputs and `columns` outputs, as csrc/panels.h calls them."""

    def __init__(
        self,
        module: ModuleType,
        packer: Packer,
        num_threads: int,
        projections: Sequence[Matrix],
        bias: Tensor | None,
        product: Product,
    ) -> None:
        """`projections` is one weight, or those of the gate and of up."""
        if len(set(map(storage, projections))) > 1:
            raise ValueError("the projections are not quantised alike")
        gated = len(projections) == 2
        self._module = module
        self.columns, self.depth = projections[0].shape
        if bias is not None:
            bias = packer.pack(bias.float()[:, None].chunk(len(projections)))
        quantised = [each for each in projections if isinstance(each, Quantised)]
        if quantised:
            packed = packer.pack_quantised(quantised, product)
        else:
            packed = packer.pack_floats(list(map(as_floats, projections)), product)
        self._can_embed = not gated and all(each.is_integer for each in quantised)
        self.weights = Struct(
            (packed.panels, bias, self.depth, self.columns, packed.dtype_code, product, gated),
            (num_threads, packed.scales, packed.row_scales, packed.group),
        )
        """The layer's `Weights` struct."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        *leading, _ = x.shape
        out = x.new_empty((*leading, self.columns))
        self._module.linear(
            self.weights.address,
            address(x, *leading, self.depth),
            NULL if residual is None else address(residual, *leading, self.columns),
            out.data_ptr(),
            math.prod(leading),
            self.columns,
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        """Returns these rows of the weight, which must be in floats or in integers."""
        wanted = array("q", ids.tolist())
        in_range = not wanted or 0 <= min(wanted) <= max(wanted) < self.columns
        if not (self._can_embed and in_range):
            raise ValueError("the weight has no such rows to give")
        out = torch.empty((len(wanted), self.depth))
        self._module.embed(
            self.weights.address, wanted.buffer_info()[0], out.data_ptr(), len(wanted)
        )
        return out


class NativeHeadLinear:
    """A linear layer for each head, from [row, head, in] to [row, head, out]."""

    def __init__(self, layers: Sequence[NativeLinear]) -> None:
        self.layers = layers

    def __call__(self, x: Tensor) -> Tensor:
        pairs = zip(self.layers, x.transpose(0, 1).contiguous(), strict=True)
        return torch.stack([layer(rows) for layer, rows in pairs], 1)


def weights_of(layer: object, columns: int, depth: int) -> Struct:
    """Returns the `Weights` struct of a layer that must be native, and have this shape."""
    if not isinstance(layer, NativeLinear) or (layer.columns, layer.depth) != (columns, depth):
        raise ValueError(f"expected a native linear layer from {depth} to {columns}")
    return layer.weights
