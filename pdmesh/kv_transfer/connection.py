"""The links from all of a decode worker's ranks to one prefill worker."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pdmesh.kv_transfer.plan.pool_plan import Chunk
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.read_turns import ReadTurns
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.rpc.ranks import wait_for_all
from pdmesh.v1.transport_pb2 import TransportEndpoint

MEASURED_READS = 16


class CompletedRead(NamedTuple):
    num_bytes: int
    num_ranges: int
    duration_s: float
    """The time spent reading, without the waits before and between the chunk's slices."""


class PeerConnection:
    def __init__(
        self, replicas: Sequence[TransferReplica], plan: TransferPlan, transport: str
    ) -> None:
        self.plan = plan
        self.transport = transport
        self._id = uuid.uuid4().hex
        self._replicas = replicas
        self._ranks = [rank for replica in replicas for rank in replica.ranks]
        self._turns = [ReadTurns(replica.staging, self._id) for replica in replicas]

    async def open(self, endpoints: Sequence[TransportEndpoint], timeout_s: float) -> None:
        """Raises TransportError unless a test read passes between each pair of ranks."""
        calls = (rank.connect(self._id, self.plan, endpoints, timeout_s) for rank in self._ranks)
        opening = asyncio.ensure_future(wait_for_all(calls))
        try:
            await asyncio.shield(opening)
        except BaseException:
            opening.add_done_callback(self._close_abandoned)
            raise

    def _close_abandoned(self, opening: asyncio.Future[Any]) -> None:
        if not opening.cancelled():
            opening.exception()  # Nobody waits for the error now, and asyncio would log it.
        self.close()

    async def test(self, timeout_s: float) -> None:
        """Repeats the test reads. They wait for any read that is under way."""
        await wait_for_all(rank.test_links(self._id, timeout_s) for rank in self._ranks)

    def close(self) -> None:
        for rank in self._ranks:
            rank.disconnect(self._id)

    async def fetch(
        self, replica: TransferReplica, chunk: Chunk, on_start: Callable[[], object]
    ) -> CompletedRead:
        """Reads the chunk on each of the replica's ranks.

        It may be cancelled only until it calls `on_start`.
        """
        pool_plan = self.plan.pool_plans[chunk.pool]
        staging_bytes = pool_plan.destination_staging_layout.page_bytes * pool_plan.num_pages(chunk)
        async with self._turns[replica.index].take(pool_plan.staged, staging_bytes) as turn:
            on_start()
            chunk = replace(chunk, destination_staging=turn.staging_offset)
            calls = [rank.fetch(self._id, pool_plan, chunk) for rank in replica.ranks]
            num_ranges = sum(await wait_for_all(calls))
        return CompletedRead(pool_plan.num_bytes(chunk), num_ranges, turn.duration_s)

    async def measure(self, block_bytes: int) -> tuple[int, float]:
        """Reads blocks of this size, and returns the bytes and the seconds. Never cancel it."""
        rank = self._replicas[0].ranks[0]
        async with self._turns[0].take(is_staged=False, staging_bytes=block_bytes) as turn:
            offset = turn.staging_offset
            duration_s = await rank.time_reads(self._id, offset, block_bytes, MEASURED_READS)
            return block_bytes * MEASURED_READS, duration_s
