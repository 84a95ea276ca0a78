import asyncio

from pdmesh.worker.staging import StagingSpace


async def claim(space, num_bytes, peer):
    task = asyncio.create_task(space.acquire(num_bytes, peer))
    await asyncio.sleep(0)
    return task


async def test_a_full_buffer_makes_claims_wait_in_order():
    space = StagingSpace(100)
    assert [await space.acquire(40, peer) for peer in "ab"] == [0, 40]
    large, small = await claim(space, 60, "c"), await claim(space, 10, "d")
    assert not large.done()
    assert not small.done()
    space.release(40)
    assert await large == 40
    space.release(0)
    assert await small == 0


async def test_a_peer_that_never_reads_holds_half_at_most():
    space = StagingSpace(100)
    stuck = [await claim(space, 25, "stuck") for _ in range(4)]
    assert [task.done() for task in stuck] == [True, True, False, False]
    assert await space.acquire(50, "healthy") == 50
    for task in stuck:
        task.cancel()


async def test_a_claim_that_is_cancelled_holds_nothing():
    space = StagingSpace(100)
    await space.acquire(100, "a")
    waiting, granted = await claim(space, 100, "b"), await claim(space, 100, "c")
    waiting.cancel()
    space.release(0)
    granted.cancel()  # It has its room, and has not yet been told.
    await asyncio.wait([waiting, granted])
    assert space.bytes_in_use == 0
