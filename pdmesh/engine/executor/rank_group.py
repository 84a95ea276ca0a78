"""Starts all of a worker's ranks, and has them load the model and open their KV caches."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pdmesh.config.roles import role_of, role_settings_of
from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.executor.node_calls import RemoteRank
from pdmesh.engine.executor.node_ranks import NodeRanks
from pdmesh.engine.executor.other_node_rank import OtherNodeRank
from pdmesh.engine.executor.rank_worker import LoadRequest, RankWorker, Rendezvous
from pdmesh.engine.executor.step_changes import StepEncoder
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.steps import ModelInput, SequenceOutput
from pdmesh.engine.sizing.memory import DeviceMemory
from pdmesh.errors import StartupError
from pdmesh.kv.geometry import Geometry
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.transport.available import offered_by_all
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.models.select import AnySpec
from pdmesh.rpc.node_server import OtherNode
from pdmesh.rpc.rank_fallbacks import FallbackCollector
from pdmesh.rpc.ranks import LocalRank, Rank, wait_for_all
from pdmesh.v1.worker_pb2 import ModelFingerprint


@dataclass(frozen=True)
class RankExecutor:
    """The `Executor` of one replica's `RankWorker`s."""

    ranks: Sequence[Rank[RankWorker]]
    transfer_ranks: Sequence[AgentClient]
    is_on_cpu: bool
    encoder: StepEncoder

    def execute(self, model_input: ModelInput) -> list[asyncio.Future[list[SequenceOutput]]]:
        """The rank in this process gets the step itself, and the others get what has changed."""
        changes = b""
        calls = []
        for rank in self.ranks:
            if isinstance(rank, LocalRank):
                calls.append(rank.call_in_order(RankWorker.step, model_input))
            else:
                changes = changes or self.encoder.encode(model_input)
                calls.append(rank.call_in_order(RankWorker.step_from_changes, changes))
        return calls

    async def take_role(self, settings: WorkerSettings) -> None:
        role = role_of(settings)
        role_settings = role_settings_of(settings)
        await wait_for_all(
            rank.call_in_order(RankWorker.take_role, role, role_settings) for rank in self.ranks
        )


class RankGroup:
    """Rank 0 is in this process. The others are its children, or are on the worker's other nodes.

    Ranks are numbered through the whole worker, replica by replica, and fill the nodes in order.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        fallbacks: Counter[str],
        other_nodes: Sequence[OtherNode] = (),
    ) -> None:
        """Every rank's fallbacks are added to `fallbacks`."""
        if len(other_nodes) + 1 < settings.num_nodes:
            raise StartupError(f"this command can't run a worker on {settings.num_nodes} nodes")
        self._settings = settings
        self._fallbacks = fallbacks
        self._other_nodes = other_nodes
        self._own = NodeRanks(settings, RankWorker)
        self._remote = [RemoteRank(node, index) for node in other_nodes for index in node.ranks]
        self.first = self._own.first
        self._collectors: dict[Rank[RankWorker], FallbackCollector] = {}

    @property
    def is_on_cpu(self) -> bool:
        return self.first.kernels.device.type == "cpu"

    @property
    def _ranks(self) -> list[Rank[RankWorker]]:
        return [*self._own.by_index.values(), *self._remote]

    async def start(self) -> None:
        """Starts this node's other ranks. Call `run` next."""
        await self._own.start()

    async def run(self) -> None:
        """Raises RestartError when one of those ranks dies. Cancelling this ends them."""
        await self._own.run()

    async def check_other_nodes(self, folder: Path, fingerprint: ModelFingerprint) -> None:
        """Waits for them, and refuses one with another model or another kind of device."""
        first_ranks = self._remote[:: self._settings.ranks_on_a_node]
        copies = await asyncio.gather(
            *(rank.call(OtherNodeRank.fingerprint_copy, folder) for rank in first_ranks)
        )
        for node, rank, copy in zip(self._other_nodes, first_ranks, copies, strict=True):
            if copy != fingerprint:
                raise StartupError(
                    f"{node.name} has other files than node 0 for --model {self._settings.model}"
                )
            if (await rank.call(RankWorker.memory)).is_host != self.first.memory().is_host:
                raise StartupError(f"only one of node 0 and {node.name} is on GPUs; see --device")

    async def load_model(
        self, folder: Path, spec: AnySpec, geometries: tuple[Geometry, ...], context_length: int
    ) -> int:
        """Returns the most bytes of weights that any rank holds. Any other nodes have joined."""
        with tempfile.TemporaryDirectory(prefix="pdmesh-") as shared_folder:
            rendezvous: Rendezvous = shared_folder
            calls = []
            if self._other_nodes:
                rendezvous = store = self.first.open_rendezvous(self._other_nodes[-1].host)
                calls = [rank.call(OtherNodeRank.load_copy, folder, store) for rank in self._remote]
            request = LoadRequest(folder, spec, geometries, context_length, rendezvous)
            calls += [rank.call(RankWorker.load, request) for rank in self._own.by_index.values()]
            # The first error is raised at once, since the other ranks may wait for that rank.
            return max(await asyncio.gather(*calls))

    async def tightest_memory(self) -> DeviceMemory:
        memories = await wait_for_all(rank.call(RankWorker.memory) for rank in self._ranks)
        return min(memories, key=lambda memory: memory.free / memory.num_ranks)

    async def open_kv_caches(
        self, pool_pages: tuple[int, ...], config: TransportConfig
    ) -> list[str]:
        """Returns the transports that may work on every rank, best first."""
        own = self._own.by_index.values()
        calls = [rank.call(RankWorker.open_kv_cache, pool_pages, config) for rank in own]
        calls += [rank.call(OtherNodeRank.open_own_kv_cache, pool_pages) for rank in self._remote]
        offers = await wait_for_all(calls)
        transports = offered_by_all(offers)
        if config.transports and not transports:
            found = " and ".join(dict.fromkeys(map(",".join, offers)))
            raise StartupError(f"the ranks have no transport in common: {found}; see --transport")
        self._collectors = {rank: FallbackCollector(rank, self._fallbacks) for rank in self._ranks}
        await wait_for_all(collector.collect() for collector in self._collectors.values())
        return transports

    async def warm_up(self, limits: SchedulerLimits) -> None:
        # The first error is raised at once, since the other ranks may wait for that rank.
        await asyncio.gather(*(rank.call(RankWorker.warm_up, limits) for rank in self._ranks))

    def executors(self, schedulers: Sequence[Scheduler]) -> list[RankExecutor]:
        """Returns one for each replica, given each replica's scheduler."""
        size = self._settings.ranks_per_replica
        executors = []
        for replica, scheduler in enumerate(schedulers):
            ranks = self._ranks[replica * size : (replica + 1) * size]
            agents = [AgentClient(rank, self._collectors[rank].collect) for rank in ranks]
            encoder = StepEncoder(partial(admitted_keys, scheduler))
            executors.append(RankExecutor(ranks, agents, self.is_on_cpu, encoder))
        return executors


def admitted_keys(scheduler: Scheduler) -> Iterator[int]:
    return (sequence.arrival for sequence in scheduler.admitted)
