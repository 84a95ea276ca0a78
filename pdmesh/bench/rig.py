"""Handoffs without a model: real ranks, plans, staging and transports.

Only the control messages differ from a mesh's. They pass through memory, and not gRPC.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from opentelemetry.trace import INVALID_SPAN

from pdmesh.handoff import negotiation
from pdmesh.handoff.receiver import Receiver, Timeouts
from pdmesh.handoff.sender import Sender
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.plan import Plan
from pdmesh.tasks import together
from pdmesh.transport.base import Wiring
from pdmesh.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.v1.worker_pb2 import TransferPolicy, WorkerInfo
from pdmesh.worker.connection import Connection
from pdmesh.worker.ranks import ChildRank
from pdmesh.worker.receiving import Receiving, Totals
from pdmesh.worker.replica import Replica
from pdmesh.worker.sending import Sending

T = TypeVar("T")

RANK = "pdmesh.bench.transfer_rank:TransferRank"
SPARE_PAGES = 1.25
TIMEOUT_S = 600.0


@dataclass(frozen=True)
class Side:
    geometries: tuple[Geometry, ...]
    replica: Replica
    num_pages: int

    def scattered_pages(self, num_tokens: int) -> list[list[int]]:
        return [random.sample(range(self.num_pages), self.geometries[0].pages_for(num_tokens))]


class Rig:
    def __init__(self, tasks: asyncio.TaskGroup, wiring: Wiring, factory: str) -> None:
        self._tasks = tasks
        self._wiring = wiring
        self._factory = factory
        self.running: list[asyncio.Task[None]] = []

    async def side(self, geometry: Geometry, num_ranks: int, num_tokens: int) -> Side:
        """Starts the ranks of a cache with room for these tokens, and some to spare."""
        geometries, ranks = geometry.split(num_ranks), []
        num_pages = int(geometry.pages_for(num_tokens) * SPARE_PAGES)
        for index, part in enumerate(geometries):
            ranks.append(rank := ChildRank(f"rank-{index}"))
            await rank.start("error", self._factory, index, part, num_pages, self._wiring)
            self.running.append(self._tasks.create_task(rank.run()))
        return Side(geometries, Replica(0, ranks, self._wiring.staging_bytes), num_pages)

    def plan(self, source: Side, destination: Side, policy: TransferPolicy) -> Plan:
        policy.staging_bytes = self._wiring.staging_bytes
        prefill, decode = (
            WorkerInfo(
                geometries=[g.to_proto() for g in side.geometries],
                transports=["any"],
                policy=policy,
            )
            for side in (source, destination)
        )
        return negotiation.agree(prefill, negotiation.handshake_request(decode, "", ["any"]))


@asynccontextmanager
async def rig(wiring: Wiring, factory: str = RANK) -> AsyncIterator[Rig]:
    try:
        async with asyncio.TaskGroup() as tasks:
            yield (made := Rig(tasks, wiring, factory))
            for task in made.running:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _drain(queue: asyncio.Queue[T]) -> AsyncIterator[T]:
    while True:
        yield await queue.get()


class Pair:
    def __init__(self, source: Side, destination: Side, plan: Plan, transport: str) -> None:
        self._source = source
        self._destination = destination
        self.connection = Connection([destination.replica], plan, transport)

    async def open(self) -> None:
        endpoints = await self._source.replica.on_all("mover.endpoint", self.connection.transport)
        await self.connection.open(endpoints, TIMEOUT_S)

    async def hand_off(self, num_tokens: int) -> tuple[float, Totals]:
        """Moves a computed prompt between scattered pages, and returns the seconds it took."""
        plan, totals = self.connection.plan, Totals()
        self.pages = [
            side.scattered_pages(num_tokens) for side in (self._source, self._destination)
        ]
        steps: asyncio.Queue[tuple[int, Token | None]] = asyncio.Queue()
        requests: asyncio.Queue[PrefillRequest] = asyncio.Queue()
        replies: asyncio.Queue[PrefillResponse] = asyncio.Queue()
        steps.put_nowait((num_tokens, Token()))

        async def go_on(_: Token) -> bool:
            return True

        started = time.monotonic()
        sender = Sender(plan, self.pages[0], num_tokens, [0], TIMEOUT_S)
        receiver = Receiver(
            plan, self.pages[1], num_tokens, [0], 1, Timeouts(TIMEOUT_S, TIMEOUT_S), started
        )
        sending = Sending(sender, plan, self._source.replica, "peer", INVALID_SPAN)
        receiving = Receiving(
            receiver, self.connection, self._destination.replica, totals, INVALID_SPAN
        )
        await together(
            sending.run(steps.get, _drain(requests), replies.put),
            receiving.run(_drain(replies), requests.put_nowait, go_on, asyncio.Future()),
        )
        return time.monotonic() - started, totals
