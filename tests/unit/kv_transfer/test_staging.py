import asyncio

from pdmesh.kv_transfer.staging import StagingAllocator


async def claim(staging, num_bytes, peer):
    task = asyncio.create_task(staging.acquire(num_bytes, peer))
    await asyncio.sleep(0)
    return task


async def test_a_full_buffer_makes_claims_wait_in_order():
    staging = StagingAllocator(100)
    assert [await staging.acquire(40, peer) for peer in "ab"] == [0, 40]
    large = await claim(staging, 60, "c")
    small = await claim(staging, 10, "d")
    assert not large.done()
    assert not small.done()
    staging.release(40)
    assert await large == 40
    staging.release(0)
    assert await small == 0


async def test_a_peer_that_never_reads_holds_half_at_most():
    staging = StagingAllocator(100)
    stuck = [await claim(staging, 25, "stuck") for _ in range(4)]
    assert [task.done() for task in stuck] == [True, True, False, False]
    assert await staging.acquire(50, "healthy") == 50
    for task in stuck:
        task.cancel()


async def test_a_claim_that_is_cancelled_holds_nothing():
    staging = StagingAllocator(100)
    await staging.acquire(100, "a")
    waiting = await claim(staging, 100, "b")
    granted = await claim(staging, 100, "c")
    waiting.cancel()
    staging.release(0)
    granted.cancel()  # It has its room, and has not yet been told.
    await asyncio.wait([waiting, granted])
    assert staging.bytes_in_use == 0
