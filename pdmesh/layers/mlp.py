"""A gated MLP, for one rank's shard of its intermediate units."""

from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.kernels.experts import GatedMlp
from pdmesh.layers.checkpoint_tensors import FP4_GROUP
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.parallel import shard_range
from pdmesh.layers.specs import MlpSpec
from pdmesh.layers.weight_loader import WeightLoader


def shard_units(num_units: int, rank: int, num_ranks: int) -> range:
    """Returns a rank's units. Where it can, it keeps together those that share an FP4 scale."""
    if num_units < num_ranks:
        raise StartupError(f"an MLP of {num_units} units can't be split over {num_ranks} ranks")
    splits_by_group = num_units % FP4_GROUP == 0 and num_units >= FP4_GROUP * num_ranks
    group_size = FP4_GROUP if splits_by_group else 1
    groups = shard_range(num_units // group_size, rank, num_ranks)
    return range(groups.start * group_size, groups.stop * group_size)


def load_projections(loader: WeightLoader, name: str, spec: MlpSpec, units: range) -> GatedMlp:
    """Loads an MLP's projections for these units."""
    gate_up_proj = loader.gate_up(name, spec.intermediate_size, units, spec.bias)
    down_proj = loader.row_parallel(f"{name}.down_proj", spec.intermediate_size, units, spec.bias)
    return GatedMlp(gate_up_proj, down_proj)


class Mlp:
    def __init__(self, loader: WeightLoader, spec: MlpSpec, name: str) -> None:
        self._parallel = loader.parallel
        units = shard_units(spec.intermediate_size, self._parallel.rank, self._parallel.size)
        self._partial_sum = load_projections(loader, name, spec, units)

    def describe(self) -> GatedMlp:
        return self._partial_sum

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        own_residual = residual if self._parallel.rank == 0 else None
        return self._parallel.sum(self._partial_sum(x, own_residual))
