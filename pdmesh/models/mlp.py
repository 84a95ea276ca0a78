"""Gated MLPs, dense or as a mixture of experts."""

from itertools import accumulate

import torch
from torch import Tensor

from pdmesh.errors import StartupError
from pdmesh.kernels.base import Linear
from pdmesh.kernels.matrix import as_floats
from pdmesh.models.parallel import part
from pdmesh.models.parts import Outputs, Parts
from pdmesh.models.passes import Pass
from pdmesh.models.spec import MlpSpec, MoeSpec
from pdmesh.models.weights import FP4_GROUP


def _units(size: int, index: int, num_parts: int) -> range:
    """Where it can, it cuts between groups of inputs that may share a scale."""
    if size < num_parts:
        raise StartupError(f"an MLP of {size} units can't be split over {num_parts} ranks")
    run = FP4_GROUP if size % FP4_GROUP == 0 and size >= FP4_GROUP * num_parts else 1
    runs = part(size // run, index, num_parts)
    return range(runs.start * run, runs.stop * run)


def _load(parts: Parts, name: str, spec: MlpSpec, units: range) -> tuple[Linear, Linear]:
    gate_and_up = parts.gate_and_up(name, spec.size, units, spec.bias)
    return gate_and_up, parts.inputs(f"{name}.down_proj", spec.size, units, spec.bias)


class Mlp:
    def __init__(self, parts: Parts, spec: MlpSpec, name: str) -> None:
        self._parallel = parts.parallel
        units = _units(spec.size, self._parallel.rank, self._parallel.size)
        self.gate_and_up, self.down = _load(parts, name, spec, units)

    def part(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.gate_and_up(x), residual)

    def __call__(self, x: Tensor, residual: Tensor, step: Pass) -> Tensor:
        return self._parallel.sum(self.part(x, None if self._parallel.rank else residual))


class Router:
    """In float32. Its sums are running sums, whose order doesn't depend on the batch."""

    def __init__(self, parts: Parts, spec: MoeSpec, name: str) -> None:
        self._spec = spec
        self._kernels = parts.kernels
        weight = parts.weights.matrix(name, spec.num_experts, parts.hidden)
        self._logits = parts.kernels.linear(as_floats(weight).float())
        if spec.sigmoid:
            bias = parts.weights.get(f"{name}.e_score_correction_bias", spec.num_experts)
            self._bias = parts.keep(bias, torch.float32)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights, as [row, choice]."""
        spec, logits = self._spec, self._logits(x.float())
        if spec.sigmoid:
            scores = self._kernels.sigmoid(logits)
            merits = scores + self._bias
        else:
            scores = self._kernels.exp(logits - logits.amax(1, keepdim=True))
            merits = scores = scores / scores.cumsum(1)[:, -1:]
        if spec.top_groups < spec.groups:
            grouped = merits.view(len(x), spec.groups, -1)
            best_two = grouped.topk(min(2, grouped.shape[2])).values.cumsum(2)[..., -1]
            chosen = best_two.topk(spec.top_groups).indices
            dropped = torch.ones_like(best_two, dtype=torch.bool).scatter_(1, chosen, False)
            merits = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        experts = merits.topk(spec.top_k).indices
        weights = scores.gather(1, experts)
        if spec.normalise:
            weights = weights / (weights.cumsum(1)[:, -1:] + 1e-20)
        return experts, (weights * spec.scale).to(x.dtype)


class Moe:
    def __init__(self, parts: Parts, spec: MoeSpec, name: str) -> None:
        self._spec = spec
        self._kernels = parts.kernels
        self._parallel = parallel = parts.parallel
        self._router = Router(parts, spec, f"{name}.gate")
        ranks_per_set = parallel.world_size // parallel.expert_parts
        own_set, place = divmod(parallel.world_rank, ranks_per_set)
        units = _units(spec.size, place, ranks_per_set)
        self._experts = {
            index: self._load_expert(parts, f"{name}.experts", index, units)
            for index in part(spec.num_experts, own_set, parallel.expert_parts)
        }
        self._shared = self._shared_gate = None
        if spec.shared_size:
            self._shared = Mlp(parts, MlpSpec(spec.shared_size), f"{name}.{spec.shared_name}")
        if spec.shared_gate:
            gate = Outputs(f"{name}.{spec.shared_name}_gate", 1, range(1))
            self._shared_gate = parts.outputs([gate], parts.hidden)

    def _load_expert(
        self, parts: Parts, name: str, index: int, units: range
    ) -> tuple[Linear, Linear]:
        """A checkpoint has either tensors for each expert, or two for them all."""
        count, size, weights = self._spec.num_experts, self._spec.size, parts.weights
        if f"{name}.gate_up_proj" not in weights:
            return _load(parts, f"{name}.{index}", MlpSpec(size), units)
        both = weights.get(f"{name}.gate_up_proj", count, 2 * size, parts.hidden)[index]
        down = weights.get(f"{name}.down_proj", count, parts.hidden, size)[index]
        gate_and_up = both.view(2, size, -1)[:, units].flatten(0, 1)
        return parts.gated_linear(gate_and_up), parts.linear(down[:, units])

    def _routed(self, x: Tensor) -> Tensor:
        """This rank's part. Each row sums its experts in the order of their numbers."""
        out = torch.zeros_like(x)
        if not len(x):
            return out
        experts, weights = self._router(x)
        order = experts.flatten().argsort(stable=True)
        rows, weights = order // self._spec.top_k, weights.flatten()[order, None]
        counts = experts.flatten().bincount(minlength=self._spec.num_experts).tolist()
        starts = list(accumulate(counts, initial=0))
        for index, (gate_and_up, down) in self._experts.items():
            if counts[index]:
                own = slice(starts[index], starts[index + 1])
                out.index_add_(0, rows[own], down(gate_and_up(x[rows[own]])) * weights[own])
        return out

    def __call__(self, x: Tensor, residual: Tensor, step: Pass) -> Tensor:
        parallel = self._parallel
        local = torch.zeros_like(x) if parallel.rank else residual
        if self._shared:
            shared = self._shared.part(x)
            if self._shared_gate:
                shared = shared * self._kernels.sigmoid(self._shared_gate(x))
            local = local + shared
        if parallel.num_replicas == 1:
            return parallel.sum(local + self._routed(x))
        # Summed apart, or the order would depend on which replica has the row.
        rows = step.rows_by_replica
        routed = parallel.sum_own_rows(self._routed(parallel.gather_rows(x, rows)), rows)
        return parallel.sum(local) + routed
