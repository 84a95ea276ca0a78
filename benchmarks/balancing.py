"""Compares role balancing with every fixed split, on one trace followed by another.

It simulates them all. With --real it then repeats the best ones with real processes, whose steps
only take their calibrated time.
"""

import argparse
import asyncio
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from results import Cell, Table
from tables import number, publish, table
from timed_mesh import timed_mesh

from pdmesh.bench.load import LoadGenerator, RandomPrompts, Timing, now
from pdmesh.bench.traces import PlannedRequest, Trace
from pdmesh.client.gateway import GatewayClient, GatewayError
from pdmesh.config.names import flag
from pdmesh.launch.plan import UpOptions, default_recipe
from pdmesh.simulator.costs import read_costs
from pdmesh.simulator.deployment import Deployment
from pdmesh.simulator.mesh import SimulatedMesh
from pdmesh.simulator.replay import replay
from pdmesh.simulator.splits import with_split

NUM_WORKERS = 8
ROLE_POLL_S = 5.0
HEADER = [
    "8 workers",
    "first trace, % good",
    "second, % good",
    "both, % good",
    "share of each trace's best",
    "switches",
    "second alone, % good",
]


@dataclass(frozen=True)
class Mesh:
    num_prefills: int
    is_balanced: bool = False

    @property
    def name(self) -> str:
        split = f"{self.num_prefills}P{NUM_WORKERS - self.num_prefills}D"
        if self.is_balanced:
            return f"balanced, from {split}"
        return split if self.num_prefills else "aggregated"


@dataclass(frozen=True)
class Outcome:
    good: list[int]
    """The requests of each trace that met both limits."""
    num_switches: int


@dataclass(frozen=True)
class Load:
    costs_file: Path
    parts: list[list[PlannedRequest]]
    ttft_limit_ms: float
    itl_limit_ms: float

    @property
    def requests(self) -> list[PlannedRequest]:
        return [request for part in self.parts for request in part]

    def alone(self, index: int) -> "Load":
        """Returns one trace without the other, whose backlog would spill into it."""
        part = self.parts[index]
        start_s = part[0].due_s or 0
        return replace(self, parts=[[replace(r, due_s=(r.due_s or 0) - start_s) for r in part]])

    def settings(self, mesh: Mesh) -> dict[str, object]:
        """Returns what the gateway is given beyond its defaults."""
        targets = {"target_ttft_ms": self.ttft_limit_ms, "target_itl_ms": self.itl_limit_ms}
        return {"role_balancing": "auto", **targets} if mesh.is_balanced else {}

    def count_good(self, timings: Sequence[Timing | None]) -> list[int]:
        """A request that failed has no timing."""
        remaining = iter(timings)
        return [sum(self._is_good(next(remaining)) for _ in part) for part in self.parts]

    def _is_good(self, timing: Timing | None) -> bool:
        if timing is None:
            return False
        longest_itl_s = max(timing.itls_s, default=0)
        return (
            1e3 * timing.ttft_s <= self.ttft_limit_ms and 1e3 * longest_itl_s <= self.itl_limit_ms
        )


def read_parts(
    files: Sequence[Path], rows: int | None, stretch: float, context_length: int
) -> list[list[PlannedRequest]]:
    """Each trace starts when the last request of the one before it has been sent."""
    parts = []
    start_s = 0.0
    for file in files:
        requests = Trace(file, rows).fit(context_length, "clip").requests
        parts.append([replace(r, due_s=start_s + stretch * (r.due_s or 0)) for r in requests])
        start_s = parts[-1][-1].due_s or 0
    return parts


def deploy(costs_file: Path, mesh: Mesh, gateway_settings: dict[str, object]) -> Deployment:
    costs = read_costs(costs_file)
    measured = costs.workers[0].settings
    overrides = [f"gateway.{name}={value}" for name, value in gateway_settings.items()]
    for name in ("model", "dtype", "weight_dtype", "activation_dtype"):
        overrides.append(f"workers.{name}={measured[name]}")
    recipe = default_recipe(UpOptions(overrides=overrides), {})
    split = with_split(recipe, mesh.num_prefills, NUM_WORKERS - mesh.num_prefills)
    return Deployment.of(split, costs)


def run_simulated(load: Load, mesh: Mesh) -> Outcome:
    simulated: list[SimulatedMesh] = []

    async def keep(running: SimulatedMesh) -> None:
        simulated.append(running)

    answers = replay(deploy(load.costs_file, mesh, load.settings(mesh)), load.requests, keep)
    timings = [None if answer.error else answer.timing for answer in answers]
    return Outcome(load.count_good(timings), len(simulated[0].switches))


def run_real(runs: Sequence[tuple[Load, Mesh]]) -> list[Outcome]:
    """The meshes run side by side, since their workers mostly sleep."""

    async def send_to_all(urls: list[str]) -> list[Outcome]:
        return await asyncio.gather(*map(_send_and_watch, urls, [load for load, _ in runs]))

    with ExitStack() as stack:
        urls = []
        for load, mesh in runs:
            flags = [f"{flag(name)}={value}" for name, value in load.settings(mesh).items()]
            counts = mesh.num_prefills, NUM_WORKERS - mesh.num_prefills
            urls.append(stack.enter_context(timed_mesh(load.costs_file, *counts, flags)))
        return asyncio.run(send_to_all(urls))


async def _send(url: str, load: Load) -> list[Timing | None]:
    vocab_size = read_costs(load.costs_file).workers[0].loaded.vocab_size
    prompts = RandomPrompts(vocab_size, random.Random(0))
    async with GatewayClient(url) as gateway:
        generator = LoadGenerator(gateway, (await gateway.find_model()).name, vocab_size, None)
        started = now()

        async def send(request: PlannedRequest, due_at: float) -> Timing | None:
            try:
                timing = await generator.send(prompts.make(request), request.output_len)
            except GatewayError:
                return None
            return replace(timing, sent_at=due_at)

        sent = []
        for request in load.requests:
            due_at = started + (request.due_s or 0)
            await asyncio.sleep(due_at - now())
            sent.append(asyncio.create_task(send(request, due_at)))
        return await asyncio.gather(*sent)


async def _send_and_watch(url: str, load: Load) -> Outcome:
    """A switch shows as a worker with another role than at the last look."""
    roles: dict[str, str] = {}
    num_switches = 0
    async with GatewayClient(url) as gateway:
        sending = asyncio.create_task(_send(url, load))
        while not sending.done():
            for worker in (await gateway.get("/mesh"))["workers"]:
                num_switches += roles.get(worker["id"], worker["role"]) != worker["role"]
                roles[worker["id"]] = worker["role"]
            await asyncio.wait([sending], timeout=ROLE_POLL_S)
    return Outcome(load.count_good(sending.result()), num_switches)


def outcomes_table(load: Load, both: dict[Mesh, Outcome], second: dict[Mesh, Outcome]) -> Table:
    """`second` has the runs of the second trace alone."""
    sizes = list(map(len, load.parts))
    best_of_first = max(each.good[0] for mesh, each in both.items() if not mesh.is_balanced)
    best_of_each = best_of_first + max(each.good[0] for each in second.values())
    rows = []
    for mesh in both | second:
        cells: list[Cell] = [""] * 5
        if outcome := both.get(mesh):
            total = sum(outcome.good)
            cells = [
                *map(_percent, [*outcome.good, total], [*sizes, sum(sizes)]),
                number(total / best_of_each, digits=2),
                number(outcome.num_switches),
            ]
        alone = _percent(second[mesh].good[0], sizes[1]) if mesh in second else ""
        rows.append([mesh.name, *cells, alone])
    return table(HEADER, rows)


def _percent(count: int, total: int) -> Cell:
    return number(100 * count / total, digits=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs=2)
    parser.add_argument("--costs", type=Path, required=True, help="from `pdmesh calibrate`")
    parser.add_argument("--rows", type=int, default=1000, help="of each trace")
    parser.add_argument("--stretch", type=float, default=1.5, help="multiplies the traces' times")
    parser.add_argument("--ttft-limit-ms", type=float, default=3000)
    parser.add_argument("--itl-limit-ms", type=float, default=150)
    parser.add_argument("--real", action="store_true", help="takes as long as the traces")
    args = parser.parse_args()
    context_length = read_costs(args.costs).workers[0].loaded.context_length
    parts = read_parts(args.traces, args.rows, args.stretch, context_length)
    load = Load(args.costs, parts, args.ttft_limit_ms, args.itl_limit_ms)
    fixed = list(map(Mesh, range(NUM_WORKERS)))
    balanced = Mesh(NUM_WORKERS // 2, is_balanced=True)

    with ProcessPoolExecutor() as pool:

        def simulate_each(load: Load, meshes: list[Mesh]) -> dict[Mesh, Outcome]:
            return dict(zip(meshes, pool.map(partial(run_simulated, load), meshes), strict=True))

        both = simulate_each(load, [balanced, *fixed])
        second = simulate_each(load.alone(1), fixed)
    publish("balancing simulated", outcomes_table(load, both, second))
    if args.real:
        splits = fixed[1:]
        best_of_both = max(splits, key=lambda mesh: sum(both[mesh].good))
        best_of_first = max(splits, key=lambda mesh: both[mesh].good[0])
        best_of_second = max(splits, key=lambda mesh: second[mesh].good[0])
        meshes = list(dict.fromkeys([balanced, best_of_both, best_of_first]))
        runs = [(load, mesh) for mesh in meshes] + [(load.alone(1), best_of_second)]
        *outcomes, alone = run_real(runs)
        real = dict(zip(meshes, outcomes, strict=True))
        publish("balancing real", outcomes_table(load, real, {best_of_second: alone}), runs=1)


if __name__ == "__main__":
    main()
