"""A mixture of experts, for one rank's experts or its shards of them."""

import torch
from torch import Tensor

from pdmesh.kernels.base import Linear
from pdmesh.kernels.matrix import as_floats
from pdmesh.layers.experts import Expert, load_experts, run_experts
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.mlp import Mlp, load_projections, shard_units
from pdmesh.layers.parallel import shard_range
from pdmesh.layers.specs import MlpSpec, MoeSpec
from pdmesh.layers.weight_loader import WeightLoader

EXPERTS_SCORED_PER_GROUP = 2
NORMALISING_EPSILON = 1e-20


def _row_sums(x: Tensor) -> Tensor:
    """Sums the last axis, and keeps it. A running sum's order doesn't depend on the batch."""
    return x.cumsum(-1)[..., -1:]


class ExpertRouter:
    """Chooses each row's experts, in float32."""

    def __init__(self, loader: WeightLoader, spec: MoeSpec, name: str) -> None:
        self._spec = spec
        self._kernels = loader.kernels
        weight = loader.tensors.matrix(name, spec.num_experts, loader.hidden_size)
        self._gate = loader.kernels.linear(as_floats(weight).float())
        if spec.sigmoid:
            bias = loader.tensors.get(f"{name}.e_score_correction_bias", spec.num_experts)
            self._bias = loader.keep(bias, torch.float32)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the experts' ids and their weights, each as [row, top_k]."""
        spec = self._spec
        logits = self._gate(x.float())
        if spec.sigmoid:
            scores = self._kernels.sigmoid(logits)
            choice_scores = scores + self._bias
        else:
            scores = self._kernels.exp(logits - logits.amax(1, keepdim=True))
            scores = scores / _row_sums(scores)
            choice_scores = scores
        if spec.top_groups < spec.num_groups:
            choice_scores = self._keep_best_groups(choice_scores)
        expert_ids = choice_scores.topk(spec.top_k).indices
        weights = scores.gather(1, expert_ids)
        if spec.normalise:
            weights = weights / (_row_sums(weights) + NORMALISING_EPSILON)
        return expert_ids, (weights * spec.scale).to(x.dtype)

    def _keep_best_groups(self, scores: Tensor) -> Tensor:
        """Masks the other groups' experts. A group scores the sum of its best experts' scores."""
        grouped = scores.view(len(scores), self._spec.num_groups, -1)
        best = grouped.topk(min(EXPERTS_SCORED_PER_GROUP, grouped.shape[2])).values
        group_scores = best.cumsum(2)[..., -1]
        chosen = group_scores.topk(self._spec.top_groups).indices
        is_dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, chosen, False)
        return grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


def _load_experts(
    loader: WeightLoader, spec: MoeSpec, name: str, expert_ids: range, units: range
) -> dict[int, Expert]:
    """A checkpoint has either tensors for each expert, or two that stack all the experts."""
    size = spec.intermediate_size
    tensors = loader.tensors
    gate_up_name, down_name = (f"{name}.{each}" for each in spec.stacked_names)

    def from_own_tensors(expert_id: int) -> Expert:
        prefix = f"{name}.experts.{expert_id}"
        return _expert(*load_projections(loader, prefix, MlpSpec(size), units))

    if gate_up_name not in tensors:
        return load_experts(from_own_tensors, expert_ids)
    all_gate_up = tensors.get(gate_up_name, spec.num_experts, 2 * size, loader.hidden_size)
    all_down = tensors.get(down_name, spec.num_experts, loader.hidden_size, size)
    own_units = slice(units.start, units.stop)

    def from_stacks(expert_id: int) -> Expert:
        gate, up = all_gate_up[expert_id].view(2, size, -1)[:, own_units]
        down = all_down[expert_id][:, own_units]
        return _expert(loader.gated_linear(gate, up), loader.linear(down))

    return load_experts(from_stacks, expert_ids)


def _expert(gate_up_proj: Linear, down_proj: Linear) -> Expert:
    return lambda x: down_proj(gate_up_proj(x))


class Moe:
    def __init__(self, loader: WeightLoader, spec: MoeSpec, name: str) -> None:
        parallel = loader.parallel
        self._kernels = loader.kernels
        self._parallel = parallel
        self._router = ExpertRouter(loader, spec, f"{name}.{spec.router_name}")
        ranks_per_expert = parallel.world_size // parallel.expert_parallel_size
        ep_rank, rank_in_expert = divmod(parallel.world_rank, ranks_per_expert)
        units = shard_units(spec.intermediate_size, rank_in_expert, ranks_per_expert)
        own_ids = shard_range(spec.num_experts, ep_rank, parallel.expert_parallel_size)
        self._experts = _load_experts(loader, spec, name, own_ids, units)
        shared_name = f"{name}.{spec.shared_name}"
        self._shared_expert = None
        if spec.shared_size:
            self._shared_expert = Mlp(loader, MlpSpec(spec.shared_size), shared_name)
        self._shared_gate = None
        if spec.shared_gate:
            self._shared_gate = loader.replicated(f"{shared_name}_gate", 1, loader.hidden_size)

    def _routed_experts(self, x: Tensor) -> Tensor:
        """Returns this rank's partial sum."""
        return run_experts(self._experts, x, *self._router(x)) if len(x) else torch.zeros_like(x)

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        parallel = self._parallel
        local = residual if parallel.rank == 0 else torch.zeros_like(x)
        if self._shared_expert:
            shared = self._shared_expert.partial_sum(x)
            if self._shared_gate:
                shared = shared * self._kernels.sigmoid(self._shared_gate(x))
            local = local + shared
        if parallel.num_replicas == 1:
            return parallel.sum(local + self._routed_experts(x))
        # The two are summed apart, or the order would depend on which replica has the row.
        row_counts = batch.rows_by_replica
        all_rows = parallel.gather_rows(x, row_counts)
        routed = parallel.reduce_scatter_rows(self._routed_experts(all_rows), row_counts)
        return parallel.sum(local) + routed
