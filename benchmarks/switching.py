"""Times how long a busy worker takes to serve its other role, and how long its streams pause."""

import argparse
import asyncio
import time
from collections import defaultdict
from pathlib import Path

from results import Cell
from servers import pdmesh_up, running
from tables import publish, spread, table
from workloads import VOCAB_SIZE, partial_character_tokens

from pdmesh.bench.load import LoadGenerator, Timing
from pdmesh.client.gateway import GatewayClient
from pdmesh.config.roles import other_role
from pdmesh.config.settings import DEFAULT_MODEL
from pdmesh.tasks import until

CLIENTS = 8
INPUT_TOKENS = 256
OUTPUT_TOKENS = 64
REST_S = 3.0
"""The load gets this long to settle before each switch."""
POLL_S = 0.05
HEADER = [
    "A busy worker",
    "its requests",
    "serves its new role after, s",
    "longest ITL meanwhile, s",
]


async def _busiest(gateway: GatewayClient, role: str) -> tuple[str, int]:
    """Waits until a worker of the role has requests, and returns its id and their number."""
    while True:
        workers = [each for each in (await gateway.get("/mesh"))["workers"] if each["role"] == role]
        worker = max(workers, key=lambda each: each["requests_active"])
        if worker["requests_active"]:
            return worker["id"], worker["requests_active"]
        await asyncio.sleep(POLL_S)


def _longest_itl_s(timings: list[Timing], start: float, end: float) -> float:
    """Returns the longest of the ITLs that overlap this time."""
    return max(
        (
            itl_s
            for timing in timings
            for began, itl_s in zip(timing.arrivals, timing.itls_s, strict=False)
            if began < end and began + itl_s > start
        ),
        default=0.0,
    )


async def measure(url: str, model: str, runs: int) -> list[list[Cell]]:
    """The mesh has one prefill and two decode workers, and then two and one, by turns."""
    timings: list[Timing] = []
    switches: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    async with GatewayClient(url) as gateway:
        load = LoadGenerator(gateway, model, VOCAB_SIZE, 0, partial_character_tokens(model))

        async def client() -> None:
            while True:
                timings.append(await load.request(INPUT_TOKENS, OUTPUT_TOKENS))

        async def switch_by_turns() -> None:
            for role in ["decode", "prefill"] * runs:
                await asyncio.sleep(REST_S)
                worker, num_requests = await _busiest(gateway, role)
                started = time.perf_counter()
                await gateway.post("/switch", {"worker": worker, "role": other_role(role)})
                switches[role].append((num_requests, started, time.perf_counter()))
            num_answers = len(timings) + CLIENTS
            while len(timings) < num_answers:  # The streams that the last switch met must end.
                await asyncio.sleep(POLL_S)

        await until(switch_by_turns(), *(client() for _ in range(CLIENTS)))
    return [
        [
            f"{role} to {other_role(role)}",
            spread([num_requests for num_requests, _, _ in own]),
            spread([end - start for _, start, end in own]),
            spread([_longest_itl_s(timings, start, end) for _, start, end in own]),
        ]
        for role, own in switches.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    with running(pdmesh_up(args.model, "--decode", "2"), "/ready") as server:
        rows = asyncio.run(measure(server.url, args.model, args.runs))
    publish(f"switching {Path(args.model).name}", table(HEADER, rows), runs=args.runs)


if __name__ == "__main__":
    main()
