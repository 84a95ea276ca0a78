"""Packs workers onto the nodes of a Slurm job."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdmesh.config.settings import WorkerSettings
from pdmesh.errors import StartupError
from pdmesh.recipes.sections import Resources


class Slot(NamedTuple):
    """Where one of a worker's nodes runs."""

    node: int
    first_gpu: int


@dataclass(frozen=True)
class Placement:
    slots: list[list[Slot]]
    """Each worker has one for each of its node ranks."""
    ranks_by_node: Counter[int]


def place_on_nodes(workers: Sequence[WorkerSettings], resources: Resources) -> Placement:
    """With GPUs a worker takes the first nodes with room, and otherwise the least loaded nodes."""
    gpus_per_node = resources.gpus_per_node
    spans = [worker.num_nodes for worker in workers]
    all_nodes = range(resources.nodes or (sum(spans) if gpus_per_node else max(spans)))
    taken: Counter[int] = Counter()
    slots: list[list[Slot]] = [[] for _ in workers]
    largest_first = sorted(enumerate(workers), key=lambda pair: -pair[1].ranks_on_a_node)
    for index, worker in largest_first:
        num_ranks = worker.ranks_on_a_node
        if gpus_per_node:
            fitting = [node for node in all_nodes if taken[node] + num_ranks <= gpus_per_node]
        else:
            fitting = sorted(all_nodes, key=taken.__getitem__)
        if len(fitting) < worker.num_nodes:
            raise StartupError(
                f"{worker.worker_id} needs {worker.num_nodes} nodes with room for {num_ranks} "
                f"ranks, and {len(fitting)} have that; see resources.nodes"
            )
        for node in fitting[: worker.num_nodes]:
            slots[index].append(Slot(node, taken[node]))
            taken[node] += num_ranks
    return Placement(slots, taken)
