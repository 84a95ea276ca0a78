"""Mooncake and NIXL over verbs. `make test-rdma` runs this in a guest with Soft-RoCE.

It is a script and not a pytest file because imports take minutes under emulation.
"""

import asyncio
import os
from functools import partial
from pathlib import Path

from pdmesh.bench.harness import LinkedSides, start_harness
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.kv_transfer.transport.rdma import rdma_ports
from pdmesh.v1.worker_pb2 import TransferPolicy
from tests.rdma.rank import InspectedRank

COUNTER = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts")
LARGEST_PACKET_BYTES = 1024  # RoCE's MTU on a link whose own is 1,500.
ADDRESS = "10.78.0.1"
TOKENS = 500
BLOCK_BYTES = 1 << 20
CACHE = (CacheGroup(4, 4, 64, 64),)
# With no other transport allowed, UCX can't copy through shared memory.
os.environ |= {"UCX_TLS": "rc_verbs,ud_verbs,self", "LD_PRELOAD": "libibverbs.so.1"}


async def over_verbs(what, num_bytes, transfer):
    before = int(COUNTER.read_text())
    result = await transfer()
    await asyncio.sleep(0.1)  # The kernel caches its counters briefly.
    packets = int(COUNTER.read_text()) - before
    print(f"{what}: {num_bytes} bytes, {packets} packets", flush=True)
    assert packets >= num_bytes / LARGEST_PACKET_BYTES
    return result


async def main():
    assert rdma_ports() == ["rxe0:1"]
    network = Network(ADDRESS, ADDRESS, rdma_device="rxe0", rdma_gid_index="1")
    transport_config = TransportConfig(["mooncake", "nixl"], network, staging_bytes=1 << 20)
    async with start_harness(transport_config, InspectedRank) as harness:
        source = await harness.start_side(
            Geometry(16, Layout.NHD, KvDtype.BFLOAT16, CACHE), 1, TOKENS
        )
        other = Geometry(24, Layout.VECTORIZED_5D, KvDtype.BFLOAT16, CACHE)
        destination = await harness.start_side(other, 1, TOKENS)
        owner = source.ranks[0]
        reader = destination.ranks[0]
        plan = harness.plan(source, destination, TransferPolicy(checksums=True))
        assert plan.terms.converted
        for transport in transport_config.transports:
            linked = LinkedSides(source, destination, plan, transport)
            await linked.open()

            (endpoint,) = await source.endpoints(transport)
            expected = await owner.call(InspectedRank.first_bytes, BLOCK_BYTES)
            assert await reader.call(InspectedRank.first_bytes, BLOCK_BYTES) != expected
            read = partial(reader.call, InspectedRank.time_one_block, endpoint, BLOCK_BYTES)
            await over_verbs(f"{transport}, one block", BLOCK_BYTES, read)
            assert await reader.call(InspectedRank.first_bytes, BLOCK_BYTES) == expected

            size = TOKENS * other.token_bytes
            handoff = await over_verbs(
                f"{transport}, converted handoff", size, partial(linked.hand_off, TOKENS)
            )
            sent = await owner.call(InspectedRank.tokens, handoff.source_pages, TOKENS)
            assert (
                await reader.call(InspectedRank.tokens, handoff.destination_pages, TOKENS) == sent
            )


if __name__ == "__main__":
    asyncio.run(main())
