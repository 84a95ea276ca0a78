"""Starts all of a worker's ranks, and has them load the model and open their KV caches."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.executor.child_ranks import ChildRank
from pdmesh.engine.executor.rank_worker import LoadRequest, RankWorker
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.steps import ModelInput, SequenceOutput
from pdmesh.engine.sizing.memory import DeviceMemory
from pdmesh.kv.geometry import Geometry
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.transport.available import offered_by_all
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.models.select import AnySpec
from pdmesh.rpc.rank_fallbacks import FallbackCollector
from pdmesh.rpc.ranks import LocalRank, Rank, wait_for_all
from pdmesh.tasks import together


@dataclass(frozen=True)
class RankExecutor:
    """The `Executor` of one replica's `RankWorker`s."""

    ranks: Sequence[Rank[RankWorker]]
    transfer_ranks: Sequence[AgentClient]
    is_on_cpu: bool

    def execute(self, model_input: ModelInput) -> list[asyncio.Future[list[SequenceOutput]]]:
        return [rank.call_in_order(RankWorker.step, model_input) for rank in self.ranks]

    async def take_role(self, settings: WorkerSettings) -> None:
        await wait_for_all(
            rank.call_in_order(RankWorker.take_role, settings) for rank in self.ranks
        )


class RankGroup:
    """Rank 0 is in this process. The others are its children, or are on other nodes through Ray.

    Ranks are numbered through the whole worker, replica by replica.
    """

    def __init__(self, settings: WorkerSettings, fallbacks: Counter[str]) -> None:
        """Every rank's fallbacks are added to `fallbacks`."""
        self._settings = settings
        self._fallbacks = fallbacks
        self.first = RankWorker(settings, 0)
        self._ranks: list[Rank[RankWorker]] = [LocalRank(self.first)]
        self._watchers: list[Callable[[], Coroutine[Any, Any, NoReturn]]] = []
        self._collectors: dict[Rank[RankWorker], FallbackCollector] = {}

    @property
    def is_on_cpu(self) -> bool:
        return self.first.kernels.device.type == "cpu"

    async def start(self) -> None:
        """Starts the other ranks. Call `run` next."""
        settings = self._settings
        for index in range(1, settings.ranks_on_a_node):
            name = f"{settings.worker_id}/rank-{index}"
            child = ChildRank[RankWorker](name, settings.log_level, settings.log_format)
            await child.start(RankWorker, settings, index)
            self._ranks.append(child)
            self._watchers.append(child.run)
        if settings.num_nodes > 1:
            from pdmesh.engine.executor.ray_ranks import start_nodes  # Ray is optional.

            for node in await start_nodes(settings):
                self._ranks += node.ranks
                self._watchers.append(node.run)

    async def run(self) -> None:
        """Raises RestartError when another rank dies. Cancelling this ends those ranks."""
        await together(*(watch() for watch in self._watchers))

    async def load_model(
        self, folder: Path, spec: AnySpec, geometries: tuple[Geometry, ...], context_length: int
    ) -> int:
        """Returns the most bytes of weights that any rank holds."""
        with tempfile.TemporaryDirectory(prefix="pdmesh-") as shared_folder:
            is_multi_node = self._settings.num_nodes > 1
            rendezvous = self.first.open_rendezvous() if is_multi_node else shared_folder
            request = LoadRequest(folder, spec, geometries, context_length, rendezvous)
            # The first error is raised at once, since the other ranks may wait for that rank.
            calls = [rank.call(RankWorker.load, request) for rank in self._ranks]
            return max(await asyncio.gather(*calls))

    async def tightest_memory(self) -> DeviceMemory:
        memories = await wait_for_all(rank.call(RankWorker.memory) for rank in self._ranks)
        return min(memories, key=lambda memory: memory.free)

    async def open_kv_caches(
        self, pool_pages: tuple[int, ...], config: TransportConfig
    ) -> list[str]:
        """Returns the transports that may work on every rank, best first."""
        offers = await wait_for_all(
            rank.call(RankWorker.open_kv_cache, pool_pages, config) for rank in self._ranks
        )
        self._collectors = {rank: FallbackCollector(rank, self._fallbacks) for rank in self._ranks}
        await wait_for_all(collector.collect() for collector in self._collectors.values())
        return offered_by_all(offers)

    async def warm_up(self, limits: SchedulerLimits) -> None:
        # The first error is raised at once, since the other ranks may wait for that rank.
        await asyncio.gather(*(rank.call(RankWorker.warm_up, limits) for rank in self._ranks))

    def executors(self) -> list[RankExecutor]:
        """Returns one for each replica."""
        size = self._settings.ranks_per_replica
        executors = []
        for start in range(0, len(self._ranks), size):
            ranks = self._ranks[start : start + size]
            agents = [AgentClient(rank, self._collectors[rank].collect) for rank in ranks]
            executors.append(RankExecutor(ranks, agents, self.is_on_cpu))
        return executors
