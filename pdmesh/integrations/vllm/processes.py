"""The worker's links to the scheduler and the ranks of one of vLLM's data-parallel engines."""

import asyncio
import socket
from collections import Counter
from dataclasses import replace

from pdmesh.config.settings import WorkerSettings
from pdmesh.integrations.vllm import sockets
from pdmesh.integrations.vllm.messages import Command, Hello, Report
from pdmesh.integrations.vllm.rank import RankDescription, VllmRank
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.rpc.rank_fallbacks import FallbackCollector
from pdmesh.rpc.rank_socket import SocketRank, frame, next_frame
from pdmesh.rpc.ranks import wait_for_all

SCHEDULER_NAME = "vLLM's engine core"


class ReplicaProcesses:
    """`connect` comes first. Each rank's `run` must then keep running."""

    hello: Hello
    descriptions: list[RankDescription]

    def __init__(self, index: int, engine_id: str, num_ranks: int, fallbacks: Counter[str]) -> None:
        self.index = index
        self._engine_id = engine_id
        numbers = range(index * num_ranks, (index + 1) * num_ranks)
        self.ranks = [SocketRank[VllmRank](f"vLLM's rank {number}") for number in numbers]
        self._collectors = {rank: FallbackCollector(rank, fallbacks) for rank in self.ranks}

    async def connect(self) -> None:
        self._reader, self._writer = await sockets.connect(self._engine_id, sockets.SCHEDULER)
        self.hello = await next_frame(self._reader, SCHEDULER_NAME)
        for index, rank in enumerate(self.ranks):
            rank.reader, rank.writer = await sockets.connect(
                self._engine_id, sockets.rank_name(index)
            )
            rank.processes = {_peer_pid(rank.writer): rank.name}
        # A lone rank runs inside the engine core's process.
        self.ranks[0].processes[_peer_pid(self._writer)] = SCHEDULER_NAME

    async def open(self, settings: WorkerSettings, config: TransportConfig) -> list[list[str]]:
        """Returns the transports that may work on each rank, or raises a rank's refusal."""
        self.descriptions = await wait_for_all(rank.call(VllmRank.describe) for rank in self.ranks)
        calls = []
        for index, rank in enumerate(self.ranks, self.index * len(self.ranks)):
            own = replace(config, network=config.network.for_rank(settings, index))
            calls.append(rank.call(VllmRank.open, own))
        offers = await wait_for_all(calls)
        await wait_for_all(collector.collect() for collector in self._collectors.values())
        return offers

    def transfer_ranks(self) -> list[AgentClient]:
        return [AgentClient(rank, self._collectors[rank].collect) for rank in self.ranks]

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(command))

    async def next_report(self) -> Report:
        report: Report = await next_frame(self._reader, SCHEDULER_NAME)
        return report


def _peer_pid(writer: asyncio.StreamWriter) -> int:
    layout = sockets.PEER_CREDENTIALS
    peer = writer.get_extra_info("socket")
    pid, _, _ = layout.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return int(pid)
