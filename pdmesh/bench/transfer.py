"""Times handoffs between geometries, beside the same transport moving one contiguous block."""

import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from pdmesh.bench.rig import Pair, Side, rig
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.transport.base import Wiring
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
    wiring: Wiring, cache: str, num_tokens: int, runs: int, slices: bool
) -> AsyncIterator[Result]:
    """With `slices`, unequal TP is also run once without staging."""
    transport, whole = (
        wiring.transports[0],
        Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CACHES[cache],)),
    )
    block_bytes = whole.pages_for(num_tokens) * whole.page_bytes(CACHES[cache])
    async with rig(wiring) as ranks:

        async def side(shape: Shape) -> Side:
            geometry = replace(whole, page_size=shape.page_size, layout=shape.layout)
            return await ranks.side(geometry, shape.num_ranks, num_tokens)

        sources = {shape: await side(shape) for shape in {case[0] for case in CASES.values()}}
        destinations = {shape: await side(shape) for shape in {case[1] for case in CASES.values()}}
        for started in (*sources.values(), *destinations.values()):
            await started.replica.on_all("mover.endpoint", transport)  # All is quiet after this.
        (block_owner,) = await sources[PLAIN].replica.on_all("mover.endpoint", transport)

        async def block_rate() -> float:
            reader = destinations[PLAIN].replica.ranks[0]
            return block_bytes / float(
                await reader.call("time_one_block", block_owner, block_bytes)
            )

        async def run(name: str, ends: list[Side], policy: TransferPolicy, count: int) -> Result:
            plan = ranks.plan(ends[0], ends[1], policy)
            pair, rates = Pair(ends[0], ends[1], plan, transport), []
            await pair.open()
            for _ in range(count):
                block = await block_rate()
                seconds, totals = await pair.hand_off(num_tokens)
                rates.append((totals.num_bytes / seconds / 1e9, block / 1e9))
            pair.connection.close()
            rate, block = map(statistics.median, zip(*rates, strict=True))
            ratio = statistics.median(ours / theirs for ours, theirs in rates)
            return Result(name, plan.terms.staged, totals.num_ranges, rate, block, ratio)

        for name, (source, destination) in CASES.items():
            ends = [sources[source], destinations[destination]]
            await run(name, ends, TransferPolicy(checksums=True), 1)  # Checks it, and warms it up.
            yield await run(name, ends, TransferPolicy(), runs)
            if slices and source.num_ranks != destination.num_ranks:
                yield await run(f"{name}, slices", ends, TransferPolicy(staging=STAGING_NEVER), 1)
