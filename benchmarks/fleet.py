"""A real bootstrap and a real router, among simulated workers whose loads never stop changing."""

import argparse
import asyncio
import multiprocessing
import random
import resource
import statistics
import sys
import time
from functools import partial

import grpc
import psutil
import uvloop
from pdmesh.gateway.cache_index import Prompt
from pdmesh.gateway.router import Router
from servers import cpu_seconds, free_port, started
from tables import publish, spread, table

from pdmesh.config.settings import GatewaySettings
from pdmesh.rpc.access import Access
from pdmesh.rpc.membership import Registration
from pdmesh.rpc.options import PATIENT, SERVER_OPTIONS
from pdmesh.rpc.roster import Roster
from pdmesh.rpc.status import Context
from pdmesh.v1 import worker_pb2 as pb
from pdmesh.v1 import worker_pb2_grpc
from pdmesh.v1.bootstrap_pb2 import WatchRequest
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub

SETTINGS = GatewaySettings()
PAGE_SIZE, OWN_PAGES, SHARED_PROMPT = 16, 256, list(range(512))
CHANGE_S, WINDOW_S, DECISIONS = 0.1, 10.0, 500


def record_of(index: int, count: int, address: str) -> pb.WorkerRecord:
    """The first half prefill. Each of the others is paired with them all."""
    is_decode = index >= count // 2
    info = pb.WorkerInfo(
        id=f"worker-{index}",
        incarnation=f"{index:032}",
        role=pb.ROLE_DECODE if is_decode else pb.ROLE_PREFILL,
        address=address,
        served_model_name=SETTINGS.model_name,
        context_length=8192,
        max_running_requests=64,
        transports=["nixl"],
    )
    info.geometries.add(page_size=PAGE_SIZE)
    status = pb.WorkerStatus(state=pb.WORKER_STATE_READY, pages_total=4096)
    for other in range(count // 2 * is_decode):
        status.pairings.add(
            prefill_id=f"worker-{other}", prefill_incarnation=f"{other:032}", transport="nixl"
        )
    return pb.WorkerRecord(info=info, status=status)


def any_load() -> pb.WorkerStatus:
    load = pb.WorkerStatus(state=pb.WORKER_STATE_READY, pages_in_use=random.randrange(4096))
    load.replicas.add(
        requests_active=random.randrange(64), prompt_tokens_pending=random.randrange(8192)
    )
    return load


class Workers(worker_pb2_grpc.WorkerServicer):
    """Every one has cached the shared prompt, which is the most work for the router."""

    def __init__(self, records: list[pb.WorkerRecord]) -> None:
        self._records = {record.info.incarnation: record for record in records}

    async def WatchState(self, request: pb.WatchStateRequest, context: Context) -> None:  # type: ignore[override]
        await context.write(pb.WatchStateResponse(worker=self._records[request.incarnation]))
        await asyncio.Future()

    async def WatchCache(self, request: pb.WatchCacheRequest, context: Context) -> None:  # type: ignore[override]
        own = random.choices(range(32000), k=OWN_PAGES * PAGE_SIZE)
        await context.write(
            pb.WatchCacheResponse(added=Prompt(SHARED_PROMPT + own).keys(PAGE_SIZE))
        )
        await asyncio.Future()


async def simulate(bootstrap: str, count: int) -> None:
    async def watch_prefills() -> None:
        async with Access().channel(bootstrap) as channel:
            request = WatchRequest(role=pb.ROLE_PREFILL)
            async for _ in BootstrapStub(channel).Watch(request, wait_for_ready=True):
                pass

    server = grpc.aio.server(options=SERVER_OPTIONS)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    records, leases = [record_of(index, count, address) for index in range(count)], []
    worker_pb2_grpc.add_WorkerServicer_to_server(Workers(records), server)
    await server.start()
    async with asyncio.TaskGroup() as tasks:
        for record in records:
            leases.append(Registration(bootstrap, Access(), partial(lambda r: r, record), any_load))
            tasks.create_task(leases[-1].run())
            if record.info.role == pb.ROLE_DECODE:
                tasks.create_task(watch_prefills())
            await asyncio.sleep(0.02)
        while True:
            for lease in leases:
                lease.touch()
            await asyncio.sleep(CHANGE_S)


def run_workers(bootstrap: str, count: int) -> None:
    uvloop.run(simulate(bootstrap, count))


async def measure(address: str, bootstrap: psutil.Process, count: int, runs: int) -> str:
    router = Router(SETTINGS, "")
    roster = Roster(address, Access(), PATIENT, router.on_member, follows_loads=True)
    following = asyncio.create_task(roster.run())
    shares, medians, slowest = [], [], []
    async with asyncio.timeout(300):
        while (router.caches.cached_tokens(Prompt(SHARED_PROMPT)) > 0).sum() < count:
            router.watch_caches()
            await asyncio.sleep(1)
    for _ in range(runs):
        used_s, begun, times = cpu_seconds([bootstrap]), time.monotonic(), []
        for _ in range(DECISIONS):
            prompt = Prompt(SHARED_PROMPT + random.choices(range(32000), k=512))
            deciding = time.perf_counter()
            route = router.route(prompt, 256)
            times.append(1e3 * (time.perf_counter() - deciding))
            if not (route and route.prefills and len(router.members) == count):
                sys.exit("workers were lost")
            await asyncio.sleep(WINDOW_S / DECISIONS)
        shares.append(100 * (cpu_seconds([bootstrap]) - used_s) / (time.monotonic() - begun))
        medians.append(statistics.median(times))
        slowest.append(statistics.quantiles(times, n=100)[-1])
    following.cancel()
    rows = [
        ["A routing decision, median, ms", spread(medians)],
        ["The same, p99", spread(slowest)],
        ["Bootstrap, % of a core", spread(shares)],
    ]
    return table([f"{count:,} workers", ""], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    address = f"127.0.0.1:{(port := free_port())}"
    with started([sys.executable, "-m", "pdmesh", "bootstrap", "--port", str(port)]) as bootstrap:
        workers = multiprocessing.get_context("spawn").Process(
            target=run_workers, args=(address, args.workers), daemon=True
        )
        workers.start()
        publish("fleet", uvloop.run(measure(address, bootstrap, args.workers, args.runs)))


if __name__ == "__main__":
    main()
