"""Mooncake and NIXL over verbs. `make test-rdma` runs this in a guest with Soft-RoCE.

It is a script and not a pytest file because imports take minutes under emulation.
"""

import asyncio
import os
from functools import partial
from pathlib import Path

from pdmesh.bench.rig import Pair, rig
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.transport.available import rdma_ports
from pdmesh.transport.base import Network, Wiring
from pdmesh.v1.worker_pb2 import TransferPolicy

COUNTER = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts")
LARGEST_PACKET_BYTES = 1024  # RoCE's MTU on a link whose own is 1,500.
ADDRESS, TOKENS, BLOCK_BYTES = "10.78.0.1", 500, 1 << 20
CACHE = (CacheGroup(4, 4, 64, 64),)
# With no other transport allowed, UCX can't copy through shared memory.
os.environ |= {"UCX_TLS": "rc_verbs,ud_verbs,self", "LD_PRELOAD": "libibverbs.so.1"}


async def over_verbs(what, num_bytes, transfer):
    before = int(COUNTER.read_text())
    await transfer()
    await asyncio.sleep(0.1)  # The kernel caches its counters briefly.
    packets = int(COUNTER.read_text()) - before
    print(f"{what}: {num_bytes} bytes, {packets} packets", flush=True)
    assert packets >= num_bytes / LARGEST_PACKET_BYTES


async def main():
    assert rdma_ports() == ["rxe0:1"]
    network = Network(ADDRESS, ADDRESS, rdma_device="rxe0", rdma_gid_index="1")
    wiring = Wiring(["mooncake", "nixl"], network, staging_bytes=1 << 20)
    async with rig(wiring, "tests.rdma.rank:InspectedRank") as ranks:
        source = await ranks.side(Geometry(16, Layout.NHD, KvDtype.BFLOAT16, CACHE), 1, TOKENS)
        other = Geometry(24, Layout.VECTORIZED_5D, KvDtype.BFLOAT16, CACHE)
        destination = await ranks.side(other, 1, TOKENS)
        owner, reader = source.replica.ranks[0], destination.replica.ranks[0]
        plan = ranks.plan(source, destination, TransferPolicy(checksums=True))
        assert plan.terms.converted
        for transport in wiring.transports:
            pair = Pair(source, destination, plan, transport)
            await pair.open()

            endpoint = await owner.call("mover.endpoint", transport)
            expected = await owner.call("first_bytes", BLOCK_BYTES)
            assert await reader.call("first_bytes", BLOCK_BYTES) != expected
            read = partial(reader.call, "time_one_block", endpoint, BLOCK_BYTES)
            await over_verbs(f"{transport}, one block", BLOCK_BYTES, read)
            assert await reader.call("first_bytes", BLOCK_BYTES) == expected

            size = TOKENS * other.token_bytes
            await over_verbs(
                f"{transport}, converted handoff", size, partial(pair.hand_off, TOKENS)
            )
            sent = await owner.call("tokens", pair.pages[0], TOKENS)
            assert await reader.call("tokens", pair.pages[1], TOKENS) == sent


if __name__ == "__main__":
    asyncio.run(main())
