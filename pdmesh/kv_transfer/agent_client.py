"""Calls the `TransferAgent` of a rank from the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from pdmesh.kv_transfer.agent import TransferAgent
from pdmesh.kv_transfer.plan.pool_plan import Chunk, HeadRoute, PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.rpc.ranks import Arguments, Rank, Result
from pdmesh.v1.transport_pb2 import TransportEndpoint


class HasAgent(Protocol):
    @property
    def agent(self) -> TransferAgent: ...


class AgentClient:
    """The `TransferRank` of any rank whose object has an agent."""

    def __init__(
        self, rank: Rank[HasAgent], on_transport_start: Callable[[], object] = lambda: None
    ) -> None:
        """`on_transport_start` follows each call that may have tried to start a transport."""
        self._rank = rank
        self._on_transport_start = on_transport_start

    def endpoint(self, transport: str) -> asyncio.Future[TransportEndpoint]:
        call = self._call(TransferAgent.endpoint, transport)
        call.add_done_callback(lambda _: self._on_transport_start())
        return call

    def warm_up_packing(self, plan: TransferPlan) -> asyncio.Future[None]:
        return self._call(TransferAgent.warm_up_packing, plan)

    def prepare(self, pool_plan: PoolPlan, chunk: Chunk) -> asyncio.Future[dict[HeadRoute, int]]:
        return self._rank.call_in_order(pack, pool_plan, chunk)

    def connect(
        self,
        connection_id: str,
        plan: TransferPlan,
        endpoints: Sequence[TransportEndpoint],
        timeout_s: float,
    ) -> asyncio.Future[None]:
        call = self._call(TransferAgent.connect, connection_id, plan, list(endpoints), timeout_s)
        call.add_done_callback(lambda _: self._on_transport_start())
        return call

    def test_links(self, connection_id: str, timeout_s: float) -> asyncio.Future[None]:
        return self._call(TransferAgent.test_links, connection_id, timeout_s)

    def disconnect(self, connection_id: str) -> asyncio.Future[None]:
        return self._call(TransferAgent.disconnect, connection_id)

    def fetch(self, connection_id: str, pool_plan: PoolPlan, chunk: Chunk) -> asyncio.Future[int]:
        return self._call(TransferAgent.fetch, connection_id, pool_plan, chunk)

    def time_reads(
        self, connection_id: str, offset: int, num_bytes: int, count: int
    ) -> asyncio.Future[float]:
        return self._call(TransferAgent.time_reads, connection_id, offset, num_bytes, count)

    def prefault(self, pool: int, start_page: int, end_page: int) -> asyncio.Future[None]:
        return self._call(TransferAgent.prefault, pool, start_page, end_page)

    def _call(
        self, method: Callable[[TransferAgent, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        return self._rank.call(call_agent, method, arguments)


def call_agent(
    target: HasAgent, method: Callable[..., Result], arguments: tuple[object, ...]
) -> Result:
    return method(target.agent, *arguments)


def pack(target: HasAgent, pool_plan: PoolPlan, chunk: Chunk) -> dict[HeadRoute, int]:
    return target.agent.prepare(pool_plan, chunk)
