"""How long the ranks wait between steps. A sleep stands for a device, which needs no core."""

import argparse
import statistics
import time
from functools import partial
from itertools import pairwise

import uvloop
from tables import publish, spread, table

from pdmesh.engine.engine import Engine
from pdmesh.engine.limits import Limits
from pdmesh.engine.loop import run_together
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.scheduler import Scheduler
from pdmesh.engine.sequence import Sequence
from pdmesh.engine.steps import Batch, Outcome
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.tasks import together, until
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.ranks import LocalRank
from pdmesh.worker.replica import Replica, run_steps

STEP_S, STEPS, PAGE_SIZE = 0.01, 200, 16
TOKEN = Token(id=1)


class Device:
    def __init__(self) -> None:
        self.busy: list[tuple[float, float]] = []

    def step(self, batch: Batch) -> list[Outcome]:
        started = time.perf_counter()
        time.sleep(STEP_S)
        outcomes = [Outcome([TOKEN]) for _ in batch.entries]
        self.busy.append((started, time.perf_counter()))
        return outcomes


async def mean_wait_ms(streams: int, overlaps: bool) -> float:
    geometry = Geometry(PAGE_SIZE, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, 8, 8),))
    pages = 2 * streams * geometry.pages_for(STEPS)
    limits = Limits((pages,), streams, streams, streams, 1, 0, False)
    engine, device = Engine(Scheduler(geometry, limits), 60, overlaps=overlaps), Device()

    async def answer() -> None:
        async with engine.admitted(Sequence([1], Sampling(), STEPS)) as job:
            while not (await job.progress()).finish_reason:
                pass

    await until(
        together(*(answer() for _ in range(streams))),
        run_together([engine], partial(run_steps, [Replica(0, [LocalRank(device)], 0)])),
    )
    return 1e3 * statistics.mean(then[0] - now[1] for now, then in pairwise(device.busy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, rows = range(parser.parse_args().runs), []
    for streams in (8, 256):
        waits = [[uvloop.run(mean_wait_ms(streams, on)) for on in (False, True)] for _ in runs]
        rows.append([str(streams), *map(spread, zip(*waits, strict=True))])
    publish("overlap", table(["Answers", "wait between steps, ms", "with overlap"], rows))


if __name__ == "__main__":
    main()
