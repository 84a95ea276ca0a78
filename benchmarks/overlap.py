"""How long the ranks wait between steps. A sleep stands for a device, which needs no core."""

import argparse
import asyncio
import statistics
import time
from functools import partial
from itertools import pairwise

import uvloop
from tables import publish, spread, table

from pdmesh.engine.core import EngineCore
from pdmesh.engine.executor.executor import run_steps
from pdmesh.engine.loop import run_step_loop
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.scheduler.steps import ModelInput, SequenceOutput
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.rpc.ranks import LocalRank
from pdmesh.sampling.params import SamplingParams
from pdmesh.tasks import together, until
from pdmesh.v1.sampling_pb2 import Token

STEP_S = 0.01
STEPS = 200
PAGE_SIZE = 16
TOKEN = Token(id=1)


class Device:
    """An executor whose one rank sleeps through each step."""

    def __init__(self) -> None:
        self._rank = LocalRank(self)
        self.busy: list[tuple[float, float]] = []

    def execute(self, model_input: ModelInput) -> list[asyncio.Future[list[SequenceOutput]]]:
        return [self._rank.call_in_order(Device.step, model_input)]

    def step(self, model_input: ModelInput) -> list[SequenceOutput]:
        started = time.perf_counter()
        time.sleep(STEP_S)
        outputs = [SequenceOutput([TOKEN]) for _ in model_input.sequences]
        self.busy.append((started, time.perf_counter()))
        return outputs


async def mean_wait_ms(streams: int, overlaps: bool) -> float:
    geometry = Geometry(PAGE_SIZE, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 8, 8),))
    pages = 2 * streams * geometry.pages_for(STEPS)
    limits = SchedulerLimits((pages,), streams, streams, streams, 1, 0, False)
    core = EngineCore(Scheduler(geometry, limits), 60, overlap_scheduling=overlaps)
    device = Device()

    async def answer() -> None:
        async with core.admit(Sequence([1], SamplingParams(), STEPS)) as request:
            while not (await request.progress()).finish_reason:
                pass

    await until(
        together(*(answer() for _ in range(streams))),
        run_step_loop([core], partial(run_steps, [device])),
    )
    return 1e3 * statistics.mean(then[0] - now[1] for now, then in pairwise(device.busy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = range(parser.parse_args().runs)
    rows = []
    for streams in (8, 256):
        waits = [[uvloop.run(mean_wait_ms(streams, on)) for on in (False, True)] for _ in runs]
        rows.append([str(streams), *map(spread, zip(*waits, strict=True))])
    publish("overlap", table(["Running requests", "wait between steps, ms", "with overlap"], rows))


if __name__ == "__main__":
    main()
