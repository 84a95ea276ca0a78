"""A decode worker's links to one prefill worker, on all of its ranks."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any

from pdmesh.kv.leg import Piece
from pdmesh.kv.plan import Plan
from pdmesh.v1.transport_pb2 import TransportEndpoint
from pdmesh.worker.ranks import results
from pdmesh.worker.replica import Replica

MEASURE_READS = 16


class Connection:
    def __init__(self, replicas: Sequence[Replica], plan: Plan, transport: str) -> None:
        self.plan = plan
        self.transport = transport
        self._key = uuid.uuid4().hex
        self._replicas = replicas
        # One read at a time, so a peer that hangs holds one piece's pages and staging.
        self._turns = [asyncio.Lock() for _ in replicas]

    async def open(self, endpoints: Sequence[TransportEndpoint], timeout_s: float) -> None:
        """Raises TransportError unless a test read passes on each pair of ranks."""
        arguments = self._key, self.plan, list(endpoints), timeout_s
        opening = asyncio.ensure_future(
            results(replica.on_all("mover.connect", *arguments) for replica in self._replicas)
        )
        try:
            await asyncio.shield(opening)
        except BaseException:
            opening.add_done_callback(self._abandon)
            raise

    def _abandon(self, opening: asyncio.Future[Any]) -> None:
        if not opening.cancelled():
            opening.exception()  # Nobody waits for it now, and asyncio would log it.
        self.close()

    async def test(self, timeout_s: float) -> None:
        """Repeats the test reads. They wait for any read that is under way."""
        await results(r.on_all("mover.test", self._key, timeout_s) for r in self._replicas)

    def close(self) -> None:
        for replica in self._replicas:
            for rank in replica.ranks:
                rank.call("mover.disconnect", self._key)

    @contextlib.asynccontextmanager
    async def _turn(self, replica: Replica, staging_bytes: int) -> AsyncIterator[int]:
        async with self._turns[replica.index], contextlib.AsyncExitStack() as stack:
            offset = 0
            if staging_bytes:
                offset = await replica.staging.acquire(staging_bytes, self._key)
                stack.callback(replica.staging.release, offset)
            yield offset

    async def fetch(self, replica: Replica, piece: Piece, on_start: Callable[[], object]) -> int:
        """Returns the number of ranges. It may be cancelled only until it calls `on_start`."""
        leg = self.plan.legs[piece.pool]
        async with self._turn(replica, leg.landing.page_bytes * leg.num_pages(piece)) as offset:
            on_start()
            piece = replace(piece, destination_staging=offset)
            return sum(await replica.on_all("mover.fetch", self._key, leg, piece))

    async def measure(self, num_bytes: int) -> tuple[int, float]:
        """Reads blocks of this size, and returns the bytes and the seconds. Never cancel it."""
        replica = self._replicas[0]
        async with self._turn(replica, num_bytes) as offset:
            arguments = self._key, offset, num_bytes, MEASURE_READS
            return num_bytes * MEASURE_READS, await replica.ranks[0].call(
                "mover.time_reads", *arguments
            )
