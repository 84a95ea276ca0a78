"""The ranks on this node. The first is in this process, and the others are its children."""

from collections.abc import Callable
from typing import Generic

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.executor.child_ranks import ChildRank
from pdmesh.rpc.ranks import LocalRank, Rank, Target_co
from pdmesh.tasks import together


class NodeRanks(Generic[Target_co]):
    def __init__(
        self, settings: WorkerSettings, make_rank: Callable[[WorkerSettings, int], Target_co]
    ) -> None:
        self._settings = settings
        self._make_rank = make_rank
        first_index, *self._child_indices = settings.ranks_of_node(settings.node_rank)
        self.first = make_rank(settings, first_index)
        self.by_index: dict[int, Rank[Target_co]] = {first_index: LocalRank(self.first)}
        self._children: list[ChildRank[Target_co]] = []

    async def start(self) -> None:
        """Starts the children. Call `run` next."""
        settings = self._settings
        for index in self._child_indices:
            name = f"{settings.worker_id}/rank-{index}"
            child = ChildRank[Target_co](name, settings.log_level, settings.log_format)
            await child.start(self._make_rank, settings, index)
            self.by_index[index] = child
            self._children.append(child)

    async def run(self) -> None:
        """Raises RestartError when a child dies or freezes. Cancelling this ends the children."""
        await together(*(child.run() for child in self._children))
