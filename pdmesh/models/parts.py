"""Makes one rank's norms and linear layers from a checkpoint."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.kernels.base import Kernels, Linear, Norm, Table
from pdmesh.kernels.matrix import Matrix, stacked, storage, to_int8
from pdmesh.models.config import RopeSpec
from pdmesh.models.parallel import Parallel
from pdmesh.models.rope import rope_table
from pdmesh.models.spec import ModelSpec
from pdmesh.models.weights import Weights

Function = Callable[[Tensor], Tensor]


class Outputs(NamedTuple):
    """Some of the outputs of a linear layer in the checkpoint."""

    name: str
    total: int
    wanted: range
    row_scales: Tensor | None = None


def elements(heads: range, dim: int, offset: int = 0) -> range:
    return range(offset + heads.start * dim, offset + heads.stop * dim)


class Parts:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        parallel: Parallel,
        context_length: int,
        in_int8: bool = False,
    ) -> None:
        self.spec = spec
        self.weights = weights
        self.kernels = kernels
        self.parallel = parallel
        self.hidden = spec.config.hidden_size
        self._context_length = context_length
        self._in_int8 = in_int8
        self._rope_tables: dict[tuple[RopeSpec, int], Tensor] = {}

    def keep(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the device, by default in the compute type."""
        kernels = self.kernels
        kept = x.to(kernels.device, dtype or kernels.dtype, copy=True).contiguous()
        kernels.weight_bytes += kept.nbytes
        return kept

    def _stored(self, weight: Matrix) -> Matrix:
        return to_int8(weight) if self._in_int8 and isinstance(weight, Tensor) else weight

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Table:
        return self.kernels.linear(self._stored(weight), bias)

    def gated_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return self.kernels.gated_linear(self._stored(weight), bias)

    def rope(self, spec: RopeSpec, head_dim: int) -> Tensor:
        key = spec, int(head_dim * spec.partial_rotary_factor)
        if key[1] % 2:
            raise StartupError(f"RoPE turns pairs, and config.json gives it {key[1]} dimensions")
        if key not in self._rope_tables:
            self._rope_tables[key] = self.keep(rope_table(*key, self._context_length))
        return self._rope_tables[key]

    def norm(
        self, name: str, width: int, epsilon: float | None = None, offset: float | None = None
    ) -> Norm:
        stored = self.weights.get(f"{name}.weight", width).float()
        weight = self.keep(stored + (self.spec.norm_offset if offset is None else offset))
        return Norm(self.kernels, weight, epsilon or self.spec.config.rms_norm_eps)

    def _read(self, part: Outputs, inputs: int) -> Matrix:
        name, count, wanted, row_scales = part
        return self.weights.matrix(name, count, inputs, wanted, row_scales=row_scales)

    def _bias(self, parts: Sequence[Outputs]) -> Tensor:
        return torch.cat([self.weights.get(f"{p.name}.bias", p.total)[p.wanted] for p in parts])

    def outputs(self, parts: Sequence[Outputs], inputs: int, bias: bool = False) -> Function:
        """One layer that computes them all, side by side."""
        read = [(part, self._read(part, inputs)) for part in parts]
        layers = []
        for _, run in groupby(read, lambda pair: storage(pair[1])):
            alike, matrices = zip(*run, strict=True)
            layers.append(self.linear(stacked(matrices), self._bias(alike) if bias else None))
        return layers[0] if len(layers) == 1 else lambda x: torch.cat([f(x) for f in layers], 1)

    def inputs(self, name: str, count: int, wanted: range, bias: bool = False) -> Linear:
        """A layer to the hidden size, for some of its inputs. The first part has the bias."""
        weight = self.weights.matrix(name, self.hidden, count, columns=wanted)
        has_bias = bias and not wanted.start
        return self.linear(
            weight, self.weights.get(f"{name}.bias", self.hidden) if has_bias else None
        )

    def gate_and_up(self, prefix: str, size: int, wanted: range, bias: bool = False) -> Linear:
        parts = [Outputs(f"{prefix}.{name}_proj", size, wanted) for name in ("gate", "up")]
        try:
            weight = stacked([self._read(part, self.hidden) for part in parts])
        except ValueError as error:
            raise StartupError(f"can't load gate_proj and up_proj of {prefix}: {error}") from None
        return self.gated_linear(weight, self._bias(parts) if bias else None)
