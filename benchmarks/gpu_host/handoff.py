"""Times handoffs of the dense model's KV between two processes that share the device."""

import asyncio
import statistics
from collections import Counter
from dataclasses import replace

from gpu_host import figures
from gpu_host.handoff_ranks import GpuRank, InterpretedRank
from gpu_host.measurement import Measurement
from pdmesh.bench.harness import LinkedSides, start_harness
from pdmesh.config.settings import PrefillSettings
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv_transfer.transport.available import candidates
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.v1.worker_pb2 import TransferPolicy

DESTINATION_LAYOUTS = (Layout.NHD, Layout.VECTORIZED_5D)
"""From `nhd`, the first is read directly and the second is staged."""


async def measure(measurement: Measurement) -> None:
    workload = measurement.workload
    shape = measurement.shape
    num_tokens = workload.handoff_tokens
    settings = PrefillSettings()
    group = CacheGroup(shape.num_layers, shape.num_kv_heads, shape.head_dim, shape.head_dim)
    geometry = Geometry(settings.page_size, Layout.NHD, KvDtype.BFLOAT16, (group,))
    transport = candidates("auto", Counter())[0]
    config = TransportConfig([transport], Network(), settings.staging_buffer_mb << 20)
    rank_class = GpuRank if workload.device == "cuda" else InterpretedRank
    async with start_harness(config, rank_class) as harness:
        source = await harness.start_side(geometry, 1, num_tokens)
        destinations = [
            await harness.start_side(replace(geometry, layout=layout), 1, num_tokens)
            for layout in DESTINATION_LAYOUTS
        ]
        for destination in destinations:
            # The first handoff has checksums. It proves the bytes and compiles the kernels.
            for checksums, runs in [(True, 1), (False, workload.runs)]:
                plan = harness.plan(source, destination, TransferPolicy(checksums=checksums))
                linked = LinkedSides(source, destination, plan, transport)
                await linked.open()
                handoffs = [await linked.hand_off(num_tokens) for _ in range(runs)]
                linked.connection.close()
            rate = statistics.median(each.num_bytes / each.duration_s for each in handoffs)
            path = "staged" if plan.terms.staged else "direct"
            measurement.record(f"{figures.HANDOFF}{path} over {transport}", rate / 1e9)


def main() -> None:
    measurement = Measurement.from_arguments()
    measurement.need_device()
    asyncio.run(measure(measurement))


if __name__ == "__main__":
    main()
