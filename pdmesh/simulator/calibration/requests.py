"""Measures, on a real mesh, what a request costs beside its model steps."""

import asyncio
import logging
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from pdmesh.bench.launch_record import LaunchRecord
from pdmesh.bench.load import LoadGenerator
from pdmesh.client.gateway import GatewayClient, Json
from pdmesh.config.model_list import MODEL_IDENTITY
from pdmesh.config.settings import ClusterSettings, GatewaySettings
from pdmesh.errors import StartupError
from pdmesh.launch import launchers
from pdmesh.launch.plan import expand, for_supervisor
from pdmesh.launch.restarts import ChildExitError
from pdmesh.launch.supervisor import RunningMesh, Supervisor
from pdmesh.recipes.recipe import Recipe
from pdmesh.simulator.calibration.fit import fit_costs, fit_line
from pdmesh.simulator.costs import Line, RequestCosts, ServingCosts
from pdmesh.simulator.splits import with_split

log = logging.getLogger(__name__)

SHORTEST_CONTEXT = 32
SHORT_PROMPT_TOKENS = 16
LONG_PROMPT_TOKENS = 256
SHORT_REQUESTS = 12
LONG_REQUESTS = 3
LONE_STREAM_TOKENS = 120
MANY_STREAMS = 16
TOKENS_OF_MANY_STREAMS = 48
REQUESTS_IN_A_ROW = 24


async def measure_requests(recipe: Recipe) -> RequestCosts:
    """Launches one prefill and one decode worker of the recipe, behind a gateway with no keys."""
    kept = {*MODEL_IDENTITY, *ClusterSettings.model_fields}
    gateway = GatewaySettings.model_validate(
        recipe.gateway.model_dump(include=kept, exclude_unset=True)
        | {"port": 0, "local_prefill": "never"}
    )
    firsts = [group for role in ("prefill", "decode") for group in recipe.of_role(role)[:1]]
    pair = with_split(replace(recipe, gateway=gateway, groups=firsts), 1, 1)
    measured: list[RequestCosts] = []
    stop = asyncio.Event()
    log.info("timing requests and handoffs on one prefill and one decode worker")
    with tempfile.TemporaryDirectory(prefix="pdmesh-") as logs:
        plan = for_supervisor(expand(pair))
        launcher = launchers.choose("local", plan, recipe.resources, Path(logs))

        async def on_ready(mesh: RunningMesh) -> None:
            vocab_size = launcher.vocab_sizes[gateway.model_name]
            load = LoadGenerator(mesh.gateway, gateway.model_name, vocab_size, seed=None)
            measured.append(await _Meter(mesh.gateway, load).measure())
            stop.set()

        try:
            await Supervisor(launcher, on_ready, restarts=False).run(stop)
        except ChildExitError as error:
            raise error.with_log(Path(logs), LaunchRecord(plan).mask.text) from None
    return measured[0]


@dataclass(frozen=True)
class _LoneRequest:
    num_tokens: int
    latency_s: float
    handoff_s: float
    chunk_bytes: float
    read_s: float


@dataclass(frozen=True)
class _CpuUse:
    counts: tuple[float, float, float]
    """The requests, the decode steps and the tokens of those steps."""
    front_end_s: float
    decode_s: float
    prefill_s: float


class _Meter:
    def __init__(self, gateway: GatewayClient, load: LoadGenerator) -> None:
        self._gateway = gateway
        self._load = load

    async def measure(self) -> RequestCosts:
        workers = await self._workers()
        room = min(worker["context_length"] for worker in workers.values())
        if room < SHORTEST_CONTEXT:
            raise StartupError(
                f"a worker's context is {room} tokens, and calibration needs {SHORTEST_CONTEXT}; "
                "see context_length and max_total_tokens"
            )
        short = SHORT_PROMPT_TOKENS
        long = min(LONG_PROMPT_TOKENS, room - 2)
        await self._load.request(long, 2)
        lengths = [short] * SHORT_REQUESTS + [long] * LONG_REQUESTS
        lone = [await self._lone_request(length) for length in lengths]
        by_length = [[each for each in lone if each.num_tokens == n] for n in (short, long)]
        latencies = [
            (alike[0].num_tokens, statistics.median(each.latency_s for each in alike))
            for alike in by_length
        ]
        reads = [
            (alike[0].chunk_bytes, statistics.median(each.read_s for each in alike))
            for alike in by_length
        ]
        uses = [
            await self._cpu_use(REQUESTS_IN_A_ROW, 1, short, 2),
            await self._cpu_use(1, 1, short, min(LONE_STREAM_TOKENS, room - short)),
            await self._cpu_use(1, MANY_STREAMS, 1, min(TOKENS_OF_MANY_STREAMS, room - 1)),
        ]
        return RequestCosts(
            latency=fit_line(latencies),
            handoff_s=max(0.0, statistics.median(each.handoff_s for each in lone)),
            read=fit_line(reads),
            front_end=_serving_costs(uses, [use.front_end_s for use in uses]),
            decode=_serving_costs(uses, [use.decode_s for use in uses]),
            prefill_request_s=uses[0].prefill_s / REQUESTS_IN_A_ROW,
        )

    async def _workers(self) -> dict[str, Json]:
        return {worker["role"]: worker for worker in (await self._gateway.get("/mesh"))["workers"]}

    async def _lone_request(self, num_tokens: int) -> _LoneRequest:
        """The gateway's timeline has its stages, and the workers' counters their steps' time."""
        before = await self._workers()
        timing = await self._load.request(num_tokens, 2)
        after = await self._workers()
        stages = (await self._gateway.get("/requests"))["requests"][0]["stages"]
        on_prefill_s = sum(each["duration_s"] for each in stages if "prefill" in each["name"])
        reads_s = [each["duration_s"] for each in stages if each["name"] == "transfer"] or [0.0]
        num_bytes = after["decode"]["kv_bytes_received"] - before["decode"]["kv_bytes_received"]
        return _LoneRequest(
            num_tokens,
            latency_s=timing.ttft_s - on_prefill_s,
            handoff_s=on_prefill_s - (after["prefill"]["busy_s"] - before["prefill"]["busy_s"]),
            chunk_bytes=num_bytes / len(reads_s),
            read_s=statistics.mean(reads_s),
        )

    async def _cpu_use(self, rounds: int, streams: int, input_len: int, output_len: int) -> _CpuUse:
        workers = await self._workers()
        pids = workers["decode"]["pid"], workers["prefill"]["pid"]
        before = _cpu_times_s(*pids)
        for _ in range(rounds):
            await asyncio.gather(
                *(self._load.request(input_len, output_len) for _ in range(streams))
            )
        after = _cpu_times_s(*pids)
        batch_size = min(streams, workers["decode"]["max_running_requests"])
        num_tokens = rounds * streams * (output_len - 1)
        counts = rounds * streams, num_tokens / batch_size, num_tokens
        return _CpuUse(counts, *(end - start for start, end in zip(before, after, strict=True)))


def _cpu_times_s(decode_pid: int, prefill_pid: int) -> tuple[float, float, float]:
    """Returns the time of all that is in front of the workers, and of each worker's event loop."""
    others = [
        each for each in psutil.Process().children() if each.pid not in (decode_pid, prefill_pid)
    ]
    times = [process.cpu_times() for process in others]
    front_end_s = time.process_time() + sum(each.user + each.system for each in times)
    return front_end_s, _main_thread_s(decode_pid), _main_thread_s(prefill_pid)


def _main_thread_s(pid: int) -> float:
    threads = psutil.Process(pid).threads()
    main = next((thread for thread in threads if thread.id == pid), threads[0])
    return float(main.user_time + main.system_time)


def _serving_costs(uses: list[_CpuUse], times_s: list[float]) -> ServingCosts:
    request_s, step_s, token_s = fit_costs([use.counts for use in uses], times_s)
    return ServingCosts(request_s=request_s, step=Line(fixed_s=step_s, each_s=token_s))
