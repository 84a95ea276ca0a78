"""Which chunks are on the ranks at once, and what becomes of them when their handoff ends."""

import asyncio
from types import SimpleNamespace

import pytest
from opentelemetry.trace import INVALID_SPAN

from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv_transfer import read_turns
from pdmesh.kv_transfer.connection import PeerConnection
from pdmesh.kv_transfer.plan.pool_plan import PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol.receiver import Receiver, Timeouts
from pdmesh.kv_transfer.protocol.states import HandoffError
from pdmesh.kv_transfer.receiving import ReceiveDriver
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.staging import StagingAllocator
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.v1.prefill_pb2 import PrefillResponse

RANKS = (Geometry(1, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 8, 8),)),)
CHUNK_BYTES = 64
NUM_CHUNKS = 3


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


class Decode:
    """A replica of one rank, whose reads end when the test says. Each chunk is one page."""

    def __init__(self):
        self.reads = {}
        """The reads that have reached the rank, by their page."""
        self.staging = StagingAllocator(4 * CHUNK_BYTES)
        self._replica = TransferReplica(0, [self], self.staging)

    def fetch(self, connection_id, pool_plan, chunk):
        (page,) = chunk.destination_pages
        self.reads[page] = asyncio.Future()
        return self.reads[page]

    def connect(self, staged=True):
        plan = TransferPlan((PoolPlan(RANKS, RANKS, staged=staged),))
        return PeerConnection([self._replica], plan, "any")

    async def receive(self, connection, first_page):
        async def announcements():
            for token in range(NUM_CHUNKS):
                pages = [] if connection.plan.terms.staged else [0]
                chunk = {"start_token": token, "end_token": token + 1, "pages": pages}
                yield PrefillResponse(chunk=chunk)
            await asyncio.Future()

        pages = [list(range(first_page, first_page + NUM_CHUNKS))]
        timeouts = Timeouts(600, 600)
        now = asyncio.get_running_loop().time()
        receiver = Receiver(connection.plan, pages, NUM_CHUNKS, [0], 1, timeouts, now)
        acks = []
        completed = []
        driver = ReceiveDriver(receiver, connection, self._replica, INVALID_SPAN, completed.append)
        task = asyncio.create_task(driver.run(announcements(), acks.append, None, asyncio.Future()))
        await settle()
        return SimpleNamespace(driver=driver, task=task, acks=acks, completed=completed)

    async def end(self, page):
        self.reads[page].set_result(1)
        await settle()


async def give_up(handoff):
    handoff.task.cancel()
    await settle()
    return handoff.driver.abandon()


async def test_two_staged_chunks_are_under_way_and_are_acknowledged_in_order():
    decode = Decode()
    handoff = await decode.receive(decode.connect(), 0)
    assert list(decode.reads) == [0, 1]
    await decode.end(1)
    assert not handoff.acks
    await decode.end(0)
    assert [ack.read.end_token for ack in handoff.acks] == [1, 2]
    assert list(decode.reads) == [0, 1, 2]


@pytest.mark.parametrize(("staged", "started"), [(True, [0, 1]), (False, [0])])
async def test_a_peer_that_hangs_ties_up_no_more_chunks_for_having_more_handoffs(staged, started):
    decode = Decode()
    connection = decode.connect(staged)
    await decode.receive(connection, 0)
    waiting = await decode.receive(connection, 10)
    assert await give_up(waiting) is None
    assert list(decode.reads) == started


async def test_reading_ahead_leaves_staging_for_other_peers():
    decode = Decode()
    for first_page in (0, 10, 20):
        await decode.receive(decode.connect(), first_page)
    assert list(decode.reads) == [0, 1, 10, 20]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_an_abandoned_handoffs_pages_are_withheld_until_both_reads_end(order):
    decode = Decode()
    stuck = await give_up(await decode.receive(decode.connect(), 0))
    assert stuck.pages == [0, 1]
    await decode.end(order[0])
    assert not stuck.ended.done()
    assert decode.staging.bytes_in_use == CHUNK_BYTES
    await decode.end(order[1])
    assert stuck.ended.done()
    assert decode.staging.bytes_in_use == 0
    assert list(decode.reads) == [0, 1]


async def test_a_failed_read_leaves_the_read_behind_it_in_quarantine():
    decode = Decode()
    handoff = await decode.receive(decode.connect(), 0)
    decode.reads[0].set_exception(TransportError("reset"))
    with pytest.raises(HandoffError, match="a read failed: reset"):
        await handoff.task
    assert handoff.driver.abandon().pages == [1]


async def test_a_reads_duration_leaves_out_its_wait_behind_another(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(read_turns, "time", clock)
    decode = Decode()
    handoff = await decode.receive(decode.connect(), 0)
    clock.monotonic = lambda: 103
    await decode.end(0)
    clock.monotonic = lambda: 105
    await decode.end(1)
    assert [read.duration_s for read in handoff.completed] == [3, 2]
