"""A mixture of experts in plain torch: the router's choice, and a call for each chosen expert."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from pdmesh.kernels.base import Linear
from pdmesh.kernels.experts import Routing

EXPERTS_SCORED_PER_GROUP = 2
NORMALISING_EPSILON = 1e-20


def _row_sums(x: Tensor) -> Tensor:
    """Sums the last axis, and keeps it. A running sum's order doesn't depend on the batch."""
    return x.cumsum(-1)[..., -1:]


@dataclass(frozen=True)
class TorchRouter:
    gate: Linear
    routing: Routing

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        routing = self.routing
        logits = self.gate(x.float())
        if routing.bias is None:
            scores = (logits - logits.amax(1, keepdim=True)).exp()
            scores = scores / _row_sums(scores)
            choice_scores = scores
        else:
            scores = logits.sigmoid()
            choice_scores = scores + routing.bias
        if routing.top_groups < routing.num_groups:
            choice_scores = self._keep_best_groups(choice_scores)
        expert_ids = choice_scores.topk(routing.top_k).indices
        weights = scores.gather(1, expert_ids)
        if routing.normalise:
            weights = weights / (_row_sums(weights) + NORMALISING_EPSILON)
        return expert_ids, (weights * routing.scale).to(x.dtype)

    def _keep_best_groups(self, scores: Tensor) -> Tensor:
        """Masks the other groups' experts. A group scores the sum of its best experts' scores."""
        grouped = scores.view(len(scores), self.routing.num_groups, -1)
        best = grouped.topk(min(EXPERTS_SCORED_PER_GROUP, grouped.shape[2])).values
        group_scores = best.cumsum(2)[..., -1]
        chosen = group_scores.topk(self.routing.top_groups).indices
        is_dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, chosen, False)
        return grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


@dataclass(frozen=True)
class TorchExperts:
    by_id: Mapping[int, Callable[[Tensor], Tensor]]

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        by_expert = expert_ids.flatten().argsort(stable=True)
        rows = by_expert // expert_ids.shape[1]
        weights = weights.flatten()[by_expert, None]
        counts = expert_ids.flatten().bincount().tolist()
        starts = list(accumulate(counts, initial=0))
        for expert_id, count in enumerate(counts):
            if count and expert_id in self.by_id:
                choices = slice(starts[expert_id], starts[expert_id + 1])
                expert_rows = rows[choices]
                results = self.by_id[expert_id](x[expert_rows])
                out.index_add_(0, expert_rows, results * weights[choices])
        return out
