"""A layer's routed experts: loading them together, and running those that the rows have chosen."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import torch
from torch import Tensor

Expert = Callable[[Tensor], Tensor]

LOADING_THREADS = 8
"""Loading waits for the file system and for page faults, so it gains from more threads than the
rank has cores. Each thread holds a copy of one expert."""


def load_experts(load: Callable[[int], Expert], expert_ids: Iterable[int]) -> dict[int, Expert]:
    """Calls `load` for several experts at once."""
    expert_ids = list(expert_ids)
    with ThreadPoolExecutor(LOADING_THREADS, "load-experts") as threads:
        return dict(zip(expert_ids, threads.map(load, expert_ids), strict=True))


def run_experts(
    experts: Mapping[int, Expert], x: Tensor, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    """Returns each row's weighted sum over those of its chosen experts that are in `experts`.

    `expert_ids` and `weights` are [row, top_k]. A row adds its experts in the order of their ids.
    """
    out = torch.zeros_like(x)
    by_expert = expert_ids.flatten().argsort(stable=True)
    rows = by_expert // expert_ids.shape[1]
    weights = weights.flatten()[by_expert, None]
    counts = expert_ids.flatten().bincount().tolist()
    starts = list(accumulate(counts, initial=0))
    for expert_id, count in enumerate(counts):
        if count and expert_id in experts:
            choices = slice(starts[expert_id], starts[expert_id + 1])
            expert_rows = rows[choices]
            out.index_add_(0, expert_rows, experts[expert_id](x[expert_rows]) * weights[choices])
    return out
