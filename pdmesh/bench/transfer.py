"""Times handoffs between geometries, beside the same transport moving one contiguous block."""

import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from pdmesh.bench.harness import KvSide, LinkedSides, start_harness
from pdmesh.bench.transfer_rank import RandomKvRank
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv_transfer.transport.base import TransportConfig
from pdmesh.v1.worker_pb2 import STAGING_NEVER, TransferPolicy

CACHES = {
    "large": CacheGroup(num_layers=32, num_heads=8, key_dim=128, value_dim=128),  # 2 MiB pages
    "small": CacheGroup(num_layers=8, num_heads=4, key_dim=64, value_dim=64),  # 128 KiB pages
}


@dataclass(frozen=True)
class Shape:
    page_size: int = 16
    layout: Layout = Layout.NHD
    num_ranks: int = 1


PLAIN = Shape()
CASES = {
    "matching": (PLAIN, PLAIN),
    "page size 16 to 64": (PLAIN, Shape(page_size=64)),
    "nhd to vectorized_5d": (PLAIN, Shape(layout=Layout.VECTORIZED_5D)),
    "TP 4 to 1": (Shape(num_ranks=4), PLAIN),
    "TP 1 to 4": (PLAIN, Shape(num_ranks=4)),
}


@dataclass(frozen=True)
class Result:
    case: str
    staged: bool
    ranges: int
    gb_per_s: float
    block_gb_per_s: float
    ratio: float
    """The median, over runs, of the handoff's bandwidth over the block's just before it."""


async def measure(
    transport_config: TransportConfig, cache: str, num_tokens: int, runs: int, slices: bool
) -> AsyncIterator[Result]:
    """With `slices`, unequal TP is also run once without staging."""
    transport = transport_config.transports[0]
    unsplit = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CACHES[cache],))
    block_bytes = unsplit.pages_for(num_tokens) * unsplit.page_bytes(CACHES[cache])
    async with start_harness(transport_config) as harness:

        async def start(shape: Shape) -> KvSide:
            geometry = replace(unsplit, page_size=shape.page_size, layout=shape.layout)
            return await harness.start_side(geometry, shape.num_ranks, num_tokens)

        sources = {shape: await start(shape) for shape in {pair[0] for pair in CASES.values()}}
        destinations = {shape: await start(shape) for shape in {pair[1] for pair in CASES.values()}}
        for side in (*sources.values(), *destinations.values()):
            await side.endpoints(transport)  # No rank is still starting while another is timed.
        (block_owner,) = await sources[PLAIN].endpoints(transport)
        (block_reader,) = destinations[PLAIN].ranks

        async def run(
            name: str, source: KvSide, destination: KvSide, policy: TransferPolicy, count: int
        ) -> Result:
            plan = harness.plan(source, destination, policy)
            linked = LinkedSides(source, destination, plan, transport)
            await linked.open()
            rates = []
            block_rates = []
            for _ in range(count):
                block_s = await block_reader.call(
                    RandomKvRank.time_one_block, block_owner, block_bytes
                )
                handoff = await linked.hand_off(num_tokens)
                block_rates.append(block_bytes / block_s / 1e9)
                rates.append(handoff.num_bytes / handoff.duration_s / 1e9)
            linked.connection.close()
            ratios = [rate / block for rate, block in zip(rates, block_rates, strict=True)]
            medians = map(statistics.median, (rates, block_rates, ratios))
            return Result(name, plan.terms.staged, handoff.num_ranges, *medians)

        for name, (source_shape, destination_shape) in CASES.items():
            sides = sources[source_shape], destinations[destination_shape]
            await run(name, *sides, TransferPolicy(checksums=True), 1)  # Checks and warms it.
            yield await run(name, *sides, TransferPolicy(), runs)
            if slices and source_shape.num_ranks != destination_shape.num_ranks:
                yield await run(f"{name}, slices", *sides, TransferPolicy(staging=STAGING_NEVER), 1)
