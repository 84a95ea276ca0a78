"""Makes one rank's norms and linear layers from a checkpoint."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.kernels.base import EmbeddingTable, Kernels, Linear, Norm
from pdmesh.kernels.fusion import Projection
from pdmesh.kernels.matrix import Matrix, stacked, storage
from pdmesh.kernels.quantise import for_vocabulary, quantise
from pdmesh.layers.checkpoint_tensors import CheckpointTensors
from pdmesh.layers.parallel import Parallel
from pdmesh.layers.rope import rope_table
from pdmesh.layers.specs import RopeSpec


class ModelConstants(Protocol):
    """What all of a model's layers have in common."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def norm_epsilon(self) -> float: ...

    @property
    def norm_offset(self) -> float: ...


def head_elements(heads: range, head_dim: int, offset: int = 0) -> range:
    """Returns where these heads lie on an axis that has one head after another, from `offset`."""
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)


class OutputShard(NamedTuple):
    """The `outputs` that this rank computes, of a linear layer in the checkpoint."""

    name: str
    num_outputs: int
    outputs: range
    row_scales: Tensor | None = None

    @classmethod
    def of_heads(
        cls,
        name: str,
        num_heads: int,
        heads: range,
        head_dim: int,
        row_scales: Tensor | None = None,
    ) -> Self:
        return cls(name, num_heads * head_dim, head_elements(heads, head_dim), row_scales)


class WeightLoader:
    def __init__(
        self,
        constants: ModelConstants,
        tensors: CheckpointTensors,
        kernels: Kernels,
        parallel: Parallel,
        context_length: int,
        weight_dtype: str = "auto",
    ) -> None:
        self._constants = constants
        self.tensors = tensors
        self.kernels = kernels
        self.parallel = parallel
        self.hidden_size = constants.hidden_size
        self._context_length = context_length
        self._weight_dtype = weight_dtype
        self._rope_tables: dict[tuple[RopeSpec, int], Tensor] = {}

    def keep(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a tensor to the device, by default in the compute type, and counts its bytes."""
        kernels = self.kernels
        kept = x.to(kernels.device, dtype or kernels.dtype, copy=True).contiguous()
        kernels.count_weight_bytes(kept.nbytes)
        return kept

    def rope(self, spec: RopeSpec, head_dim: int) -> Tensor:
        """Returns the rotary table, which all layers with the same parameters share."""
        rotary_dim = int(head_dim * spec.partial_rotary_factor)
        if rotary_dim % 2:
            raise StartupError(
                f"RoPE turns pairs, and config.json gives it {rotary_dim} dimensions"
            )
        if (spec, rotary_dim) not in self._rope_tables:
            table = rope_table(spec, rotary_dim, self._context_length)
            self._rope_tables[spec, rotary_dim] = self.keep(table)
        return self._rope_tables[spec, rotary_dim]

    def norm(
        self, name: str, width: int, epsilon: float | None = None, offset: float | None = None
    ) -> Norm:
        """Loads an RMS norm. `epsilon` and `offset` default to the model's."""
        if offset is None:
            offset = self._constants.norm_offset
        weight = self.tensors.get(f"{name}.weight", width).float() + offset
        return Norm(self.kernels, self.keep(weight), epsilon or self._constants.norm_epsilon)

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> EmbeddingTable:
        return self.kernels.linear(quantise(weight, self._weight_dtype), bias)

    def vocabulary_linear(self, weight: Matrix) -> EmbeddingTable:
        """Makes the embedding or the LM head."""
        return self.kernels.linear(quantise(weight, for_vocabulary(self._weight_dtype)))

    def gated_linear(self, gate: Matrix, up: Matrix, bias: Tensor | None = None) -> Linear:
        return self.kernels.gated_linear(
            quantise(gate, self._weight_dtype), quantise(up, self._weight_dtype), bias
        )

    def read(self, shard: OutputShard, num_inputs: int) -> Matrix:
        return self.tensors.matrix(
            shard.name, shard.num_outputs, num_inputs, shard.outputs, row_scales=shard.row_scales
        )

    def column_parallel(
        self, shards: Sequence[OutputShard], num_inputs: int, bias: bool = False
    ) -> Projection:
        """Loads a layer that computes all these shards, side by side.

        Neighbouring shards that are quantised alike are fused into one matrix.
        """
        matrices = [self.read(shard, num_inputs) for shard in shards]
        layers = []
        for _, alike in groupby(zip(shards, matrices, strict=True), lambda pair: storage(pair[1])):
            fused_shards, fused_matrices = zip(*alike, strict=True)
            fused_bias = self._bias(fused_shards) if bias else None
            layers.append(self.linear(stacked(fused_matrices), fused_bias))
        return Projection(layers)

    def replicated(
        self, name: str, num_outputs: int, num_inputs: int, bias: bool = False
    ) -> Projection:
        """Loads a layer that every rank computes whole."""
        whole = OutputShard(name, num_outputs, range(num_outputs))
        return self.column_parallel([whole], num_inputs, bias)

    def row_parallel(self, name: str, num_inputs: int, inputs: range, bias: bool = False) -> Linear:
        """Loads a layer to the hidden size, for some of its inputs.

        The ranks' results are summed, so only the first shard has the bias.
        """
        weight = self.tensors.matrix(name, self.hidden_size, num_inputs, columns=inputs)
        if bias and inputs.start == 0:
            return self.linear(weight, self.tensors.get(f"{name}.bias", self.hidden_size))
        return self.linear(weight)

    def gate_up(self, prefix: str, num_units: int, units: range, bias: bool = False) -> Linear:
        """Loads an MLP's gate and up projections as one layer, for these intermediate units."""
        shards = [OutputShard(f"{prefix}.{x}_proj", num_units, units) for x in ("gate", "up")]
        gate, up = (self.read(shard, self.hidden_size) for shard in shards)
        if storage(gate) != storage(up):
            raise StartupError(
                f"can't load gate_proj and up_proj of {prefix}: they are not quantised alike"
            )
        return self.gated_linear(gate, up, self._bias(shards) if bias else None)

    def _bias(self, shards: Sequence[OutputShard]) -> Tensor:
        biases = []
        for shard in shards:
            whole = self.tensors.get(f"{shard.name}.bias", shard.num_outputs)
            biases.append(whole[shard.outputs])
        return torch.cat(biases)
