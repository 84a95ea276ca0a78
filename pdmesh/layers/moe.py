"""A mixture of experts, for one rank's experts or its shards of them."""

import torch
from torch import Tensor

from pdmesh.kernels.experts import GatedMlp, Router, Routing
from pdmesh.kernels.fusion import MoeMlp
from pdmesh.kernels.matrix import as_floats
from pdmesh.layers.expert_dispatch import ExpertDispatcher, expert_holders
from pdmesh.layers.experts import load_experts
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.mlp import load_projections, shard_units
from pdmesh.layers.specs import MlpSpec, MoeSpec
from pdmesh.layers.weight_loader import WeightLoader


def _load_router(loader: WeightLoader, spec: MoeSpec, name: str) -> Router:
    weight = loader.tensors.matrix(name, spec.num_experts, loader.hidden_size)
    bias = None
    if spec.sigmoid:
        stored_bias = loader.tensors.get(f"{name}.e_score_correction_bias", spec.num_experts)
        bias = loader.keep(stored_bias, torch.float32)
    routing = Routing(
        spec.top_k, spec.normalise, spec.num_groups, spec.top_groups, spec.scale, bias
    )
    return loader.kernels.router(as_floats(weight), routing)


def _load_experts(
    loader: WeightLoader, spec: MoeSpec, name: str, expert_ids: range, units: range
) -> dict[int, GatedMlp]:
    """A checkpoint has either tensors for each expert, or two that stack all the experts."""
    size = spec.intermediate_size
    tensors = loader.tensors
    gate_up_name, down_name = (f"{name}.{each}" for each in spec.stacked_names)

    def from_own_tensors(expert_id: int) -> GatedMlp:
        prefix = f"{name}.experts.{expert_id}"
        return load_projections(loader, prefix, MlpSpec(size), units)

    if gate_up_name not in tensors:
        return load_experts(from_own_tensors, expert_ids)
    all_gate_up = tensors.get(gate_up_name, spec.num_experts, 2 * size, loader.hidden_size)
    all_down = tensors.get(down_name, spec.num_experts, loader.hidden_size, size)
    own_units = slice(units.start, units.stop)

    def from_stacks(expert_id: int) -> GatedMlp:
        gate, up = all_gate_up[expert_id].view(2, size, -1)[:, own_units]
        down = all_down[expert_id][:, own_units]
        return GatedMlp(loader.gated_linear(gate, up), loader.linear(down))

    return load_experts(from_stacks, expert_ids)


class Moe:
    def __init__(self, loader: WeightLoader, spec: MoeSpec, name: str) -> None:
        parallel = loader.parallel
        self._kernels = loader.kernels
        self._parallel = parallel
        self._router = _load_router(loader, spec, f"{name}.{spec.router_name}")
        ranks_per_expert = parallel.ranks_per_expert
        rank_in_expert = parallel.world_rank % ranks_per_expert
        units = shard_units(spec.intermediate_size, rank_in_expert, ranks_per_expert)
        own_ids = parallel.expert_ids(spec.num_experts, parallel.replica)
        by_id = _load_experts(loader, spec, name, own_ids, units)
        self._experts = loader.kernels.experts(by_id, loader.hidden_size, spec.num_experts)
        self._dispatcher = None
        if parallel.num_replicas > 1:
            holders = expert_holders(parallel, spec.num_experts).to(loader.kernels.device)
            self._dispatcher = ExpertDispatcher(
                parallel, self._router, self._experts, spec.top_k, holders
            )
        shared_name = f"{name}.{spec.shared_name}"
        self._shared_expert = None
        if spec.shared_size:
            shared_units = shard_units(spec.shared_size, parallel.rank, parallel.size)
            shared_spec = MlpSpec(spec.shared_size)
            self._shared_expert = load_projections(loader, shared_name, shared_spec, shared_units)
        self._shared_gate = None
        if spec.shared_gate:
            self._shared_gate = loader.replicated(f"{shared_name}_gate", 1, loader.hidden_size)

    def describe(self) -> MoeMlp:
        return MoeMlp(self._router, self._experts, self._shared_expert, self._shared_gate)

    def _routed_experts(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns this rank's partial sum."""
        if self._dispatcher is None:
            return self._experts(x, *self._router(x)) if len(x) else x
        return self._dispatcher.to_all(x) if batch.is_in_graph else self._dispatcher.to_holders(x)

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        local = residual if self._parallel.rank == 0 else None  # The sum must include it once.
        if self._shared_expert:
            shared = self._shared_expert(x)
            if self._shared_gate:
                shared = self._kernels.sigmoid_gate(shared, self._shared_gate(x))
            local = shared if local is None else local + shared
        routed = self._routed_experts(x, batch)
        return self._parallel.sum(routed if local is None else local + routed)
