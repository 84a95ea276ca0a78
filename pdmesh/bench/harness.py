"""Runs handoffs without a model, on real ranks, plans, staging and transports.

Only the control messages differ from a mesh's. They pass through memory, and not through gRPC.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from opentelemetry.trace import INVALID_SPAN

from pdmesh.bench.transfer_rank import RandomKvRank
from pdmesh.engine.executor.child_ranks import ChildRank
from pdmesh.kv.geometry import Geometry
from pdmesh.kv_transfer.agent_client import AgentClient
from pdmesh.kv_transfer.connection import CompletedRead, PeerConnection
from pdmesh.kv_transfer.interface import PrefillProgress
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol import negotiation
from pdmesh.kv_transfer.protocol.receiver import Receiver, Timeouts
from pdmesh.kv_transfer.protocol.sender import Sender
from pdmesh.kv_transfer.receiving import ReceiveDriver
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.sending import SendDriver
from pdmesh.kv_transfer.staging import StagingAllocator
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.rpc.ranks import wait_for_all
from pdmesh.tasks import together
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.transport_pb2 import TransportEndpoint
from pdmesh.v1.worker_pb2 import TransferPolicy, WorkerInfo

T = TypeVar("T")

POOL_SIZE_OVER_PROMPT = 1.25
TIMEOUT_S = 600.0


@dataclass(frozen=True)
class KvSide:
    """The ranks of one side of a handoff."""

    geometries: tuple[Geometry, ...]
    ranks: list[ChildRank[RandomKvRank]]
    replica: TransferReplica
    num_pages: int

    def scattered_pages(self, num_tokens: int) -> list[list[int]]:
        return [random.sample(range(self.num_pages), self.geometries[0].pages_for(num_tokens))]

    async def endpoints(self, transport: str) -> list[TransportEndpoint]:
        return await wait_for_all(rank.endpoint(transport) for rank in self.replica.ranks)


@dataclass(frozen=True)
class TimedHandoff:
    duration_s: float
    num_bytes: int
    num_ranges: int
    source_pages: list[list[int]]
    destination_pages: list[list[int]]


class Harness:
    def __init__(
        self, tasks: asyncio.TaskGroup, config: TransportConfig, rank_class: type[RandomKvRank]
    ) -> None:
        self._tasks = tasks
        self._config = config
        self._rank_class = rank_class
        self._rank_tasks: list[asyncio.Task[None]] = []

    async def start_side(self, geometry: Geometry, num_ranks: int, num_tokens: int) -> KvSide:
        """Starts the ranks of a cache with room for these tokens, and some to spare."""
        geometries = geometry.split(num_ranks)
        num_pages = int(geometry.pages_for(num_tokens) * POOL_SIZE_OVER_PROMPT)
        ranks = []
        for index, own in enumerate(geometries):
            rank = ChildRank[RandomKvRank](f"rank-{index}", log_level="error")
            await rank.start(self._rank_class, index, own, num_pages, self._config)
            self._rank_tasks.append(self._tasks.create_task(rank.run()))
            ranks.append(rank)
        agents = [AgentClient(rank) for rank in ranks]
        replica = TransferReplica(0, agents, StagingAllocator(self._config.staging_bytes))
        return KvSide(geometries, ranks, replica, num_pages)

    def plan(self, source: KvSide, destination: KvSide, policy: TransferPolicy) -> TransferPlan:
        policy.staging_bytes = self._config.staging_bytes

        def describe(side: KvSide) -> WorkerInfo:
            geometries = [geometry.to_proto() for geometry in side.geometries]
            return WorkerInfo(geometries=geometries, transports=["any"], policy=policy)

        request = negotiation.handshake_request(describe(destination), "", ["any"])
        return negotiation.agree(describe(source), request)

    def stop(self) -> None:
        for task in self._rank_tasks:
            task.cancel()


@asynccontextmanager
async def start_harness(
    config: TransportConfig, rank_class: type[RandomKvRank] = RandomKvRank
) -> AsyncIterator[Harness]:
    try:
        async with asyncio.TaskGroup() as tasks:
            harness = Harness(tasks, config, rank_class)
            yield harness
            harness.stop()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class LinkedSides:
    def __init__(
        self, source: KvSide, destination: KvSide, plan: TransferPlan, transport: str
    ) -> None:
        self._source = source
        self._destination = destination
        self.connection = PeerConnection([destination.replica], plan, transport)

    async def open(self) -> None:
        endpoints = await self._source.endpoints(self.connection.transport)
        await self.connection.open(endpoints, TIMEOUT_S)

    async def hand_off(self, num_tokens: int) -> TimedHandoff:
        """Moves a prompt that is already computed, between scattered pages."""
        plan = self.connection.plan
        source_pages = self._source.scattered_pages(num_tokens)
        destination_pages = self._destination.scattered_pages(num_tokens)
        steps: asyncio.Queue[PrefillProgress] = asyncio.Queue()
        steps.put_nowait(PrefillProgress(num_tokens, Token()))
        requests: asyncio.Queue[PrefillRequest] = asyncio.Queue()
        replies: asyncio.Queue[PrefillResponse] = asyncio.Queue()
        reads: list[CompletedRead] = []

        async def needs_kv(_: Token) -> bool:
            return True

        started = time.monotonic()
        timeouts = Timeouts(TIMEOUT_S, TIMEOUT_S)
        sender = Sender(plan, source_pages, num_tokens, [0], TIMEOUT_S)
        receiver = Receiver(plan, destination_pages, num_tokens, [0], 1, timeouts, started)
        sending = SendDriver(sender, plan, self._source.replica, "peer", INVALID_SPAN)
        receiving = ReceiveDriver(
            receiver, self.connection, self._destination.replica, INVALID_SPAN, reads.append
        )
        await together(
            sending.run(steps.get, _as_stream(requests), replies.put),
            receiving.run(_as_stream(replies), requests.put_nowait, needs_kv, asyncio.Future()),
        )
        return TimedHandoff(
            time.monotonic() - started,
            sum(read.num_bytes for read in reads),
            sum(read.num_ranges for read in reads),
            source_pages,
            destination_pages,
        )


async def _as_stream(queue: asyncio.Queue[T]) -> AsyncIterator[T]:
    while True:
        yield await queue.get()
