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
from pdmesh.gateway.routing.prefix_index import TokenizedPrompt
from pdmesh.gateway.routing.router import Router
from results import Table
from servers import cpu_seconds, free_port, started
from tables import publish, spread, table

from pdmesh.config.settings import GatewaySettings
from pdmesh.membership.bootstrap_client import Registration
from pdmesh.membership.registry import WorkerRegistry
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import DEFAULT_HEARTBEAT, SERVER_OPTIONS
from pdmesh.rpc.status import Context
from pdmesh.v1 import worker_pb2 as pb
from pdmesh.v1 import worker_pb2_grpc
from pdmesh.v1.bootstrap_pb2 import WatchRequest
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub

SETTINGS = GatewaySettings()
VOCAB_SIZE = 32000
CONTEXT_LENGTH = 8192
MAX_RUNNING_REQUESTS = 64
PAGE_SIZE = 16
NUM_PAGES = 4096
NUM_UNSHARED_PAGES = 256
"""Each worker has cached this many pages of its own, after the shared prefix."""
SHARED_PREFIX = list(range(512))
NUM_UNSHARED_PROMPT_TOKENS = 512
MAX_NEW_TOKENS = 256
JOIN_INTERVAL_S = 0.02
JOIN_TIMEOUT_S = 300
LOAD_CHANGE_INTERVAL_S = 0.1
RUN_S = 10.0
DECISIONS_PER_RUN = 500


def record_of(index: int, count: int, address: str) -> pb.WorkerRecord:
    """The first half are prefill workers. Each decode worker is paired with all of them."""
    is_decode = index >= count // 2
    info = pb.WorkerInfo(
        id=f"worker-{index}",
        incarnation=f"{index:032}",
        role=pb.ROLE_DECODE if is_decode else pb.ROLE_PREFILL,
        address=address,
        served_model_name=SETTINGS.model_name,
        context_length=CONTEXT_LENGTH,
        max_running_requests=MAX_RUNNING_REQUESTS,
        transports=["nixl"],
    )
    info.geometries.add(page_size=PAGE_SIZE)
    status = pb.WorkerStatus(state=pb.WORKER_STATE_READY, pages_total=NUM_PAGES)
    num_peers = count // 2 if is_decode else 0
    for other in range(num_peers):
        status.pairings.add(
            prefill_id=f"worker-{other}", prefill_incarnation=f"{other:032}", transport="nixl"
        )
    return pb.WorkerRecord(info=info, status=status)


def random_load() -> pb.WorkerStatus:
    load = pb.WorkerStatus(state=pb.WORKER_STATE_READY, pages_in_use=random.randrange(NUM_PAGES))
    load.replicas.add(
        requests_active=random.randrange(MAX_RUNNING_REQUESTS),
        prompt_tokens_pending=random.randrange(CONTEXT_LENGTH),
    )
    return load


class SimulatedWorkers(worker_pb2_grpc.WorkerServicer):
    """Every worker has cached the shared prefix, which is the most work for the router."""

    def __init__(self, records: list[pb.WorkerRecord]) -> None:
        self._records = {record.info.incarnation: record for record in records}

    async def WatchState(self, request: pb.WatchStateRequest, context: Context) -> None:  # type: ignore[override]
        await context.write(pb.WatchStateResponse(worker=self._records[request.incarnation]))
        await asyncio.Future()

    async def WatchCache(self, request: pb.WatchCacheRequest, context: Context) -> None:  # type: ignore[override]
        own = random.choices(range(VOCAB_SIZE), k=NUM_UNSHARED_PAGES * PAGE_SIZE)
        keys = TokenizedPrompt(SHARED_PREFIX + own).page_keys(PAGE_SIZE)
        await context.write(pb.WatchCacheResponse(added=keys))
        await asyncio.Future()


async def simulate(bootstrap: str, count: int) -> None:
    async def watch_prefills() -> None:
        async with ClusterCredentials().channel(bootstrap) as channel:
            request = WatchRequest(role=pb.ROLE_PREFILL)
            async for _ in BootstrapStub(channel).Watch(request, wait_for_ready=True):
                pass

    server = grpc.aio.server(options=SERVER_OPTIONS)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    records = [record_of(index, count, address) for index in range(count)]
    leases = []
    worker_pb2_grpc.add_WorkerServicer_to_server(SimulatedWorkers(records), server)
    await server.start()
    async with asyncio.TaskGroup() as tasks:
        for record in records:
            leases.append(
                Registration(
                    bootstrap, ClusterCredentials(), partial(lambda r: r, record), random_load
                )
            )
            tasks.create_task(leases[-1].run())
            if record.info.role == pb.ROLE_DECODE:
                tasks.create_task(watch_prefills())
            await asyncio.sleep(JOIN_INTERVAL_S)
        while True:
            for lease in leases:
                lease.report_load()
            await asyncio.sleep(LOAD_CHANGE_INTERVAL_S)


def run_workers(bootstrap: str, count: int) -> None:
    uvloop.run(simulate(bootstrap, count))


async def time_decisions(router: Router, count: int) -> list[float]:
    """Returns the milliseconds that each of one run's routing decisions took."""
    times_ms = []
    for _ in range(DECISIONS_PER_RUN):
        unshared = random.choices(range(VOCAB_SIZE), k=NUM_UNSHARED_PROMPT_TOKENS)
        prompt = TokenizedPrompt(SHARED_PREFIX + unshared)
        started_at = time.perf_counter()
        decision = router.route(prompt, MAX_NEW_TOKENS)
        times_ms.append(1e3 * (time.perf_counter() - started_at))
        if not (decision and decision.prefills and len(router.workers) == count):
            sys.exit("workers were lost")
        await asyncio.sleep(RUN_S / DECISIONS_PER_RUN)
    return times_ms


async def measure(address: str, bootstrap: psutil.Process, count: int, runs: int) -> Table:
    router = Router(SETTINGS, "")
    registry = WorkerRegistry(
        address, ClusterCredentials(), DEFAULT_HEARTBEAT, router.on_worker, follows_loads=True
    )
    following = asyncio.create_task(registry.run())
    cpu_percents = []
    medians_ms = []
    p99s_ms = []
    async with asyncio.timeout(JOIN_TIMEOUT_S):
        while (router.prefix_index.cached_tokens(TokenizedPrompt(SHARED_PREFIX)) > 0).sum() < count:
            router.watch_caches()
            await asyncio.sleep(1)
    for _ in range(runs):
        cpu_before_s = cpu_seconds([bootstrap])
        started_at = time.monotonic()
        times_ms = await time_decisions(router, count)
        cpu_s = cpu_seconds([bootstrap]) - cpu_before_s
        cpu_percents.append(100 * cpu_s / (time.monotonic() - started_at))
        medians_ms.append(statistics.median(times_ms))
        p99s_ms.append(statistics.quantiles(times_ms, n=100)[-1])
    following.cancel()
    rows = [
        ["A routing decision, median, ms", spread(medians_ms)],
        ["The same, p99", spread(p99s_ms)],
        ["Bootstrap, % of a core", spread(cpu_percents)],
    ]
    return table([f"{count:,} workers", ""], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    port = free_port()
    address = f"127.0.0.1:{port}"
    with started([sys.executable, "-m", "pdmesh", "bootstrap", "--port", str(port)]) as bootstrap:
        workers = multiprocessing.get_context("spawn").Process(
            target=run_workers, args=(address, args.workers), daemon=True
        )
        workers.start()
        publish("fleet", uvloop.run(measure(address, bootstrap, args.workers, args.runs)))


if __name__ == "__main__":
    main()
