"""Measures a whole mesh's start-up time, memory and idle CPU, on each transport."""

import argparse
import time
from pathlib import Path

from results import Cell
from servers import cpu_seconds, pdmesh_up, running
from tables import number, publish, table
from workloads import chat_throughput

from pdmesh.config.settings import DEFAULT_MODEL

HEADER = ["Transport", "ready after, s", "chat, tokens/s", "resident, GB", "idle, % of a core"]


def measure(model: str, transport: str, requests: int, idle_s: float) -> list[Cell]:
    with running(pdmesh_up(model, "--transport", transport), "/ready") as server:
        throughput = chat_throughput(server.url, seed=0, requests=requests)
        processes = server.processes()
        resident_bytes = sum(process.memory_info().rss for process in processes)
        cpu_before_s = cpu_seconds(processes)
        time.sleep(idle_s)
        idle_cpu_s = cpu_seconds(processes) - cpu_before_s
    return [
        f"`{transport}`",
        number(server.ready_after_s, digits=1),
        number(throughput),
        number(resident_bytes / 1e9, digits=2),
        number(100 * idle_cpu_s / idle_s, digits=1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=24, help="of the chat workload")
    parser.add_argument("--idle-s", type=float, default=30)
    parser.add_argument("transports", nargs="*", default=["nixl", "mooncake_tcp", "grpc"])
    args = parser.parse_args()
    rows = [measure(args.model, name, args.requests, args.idle_s) for name in args.transports]
    publish(f"footprint {Path(args.model).name}", table(HEADER, rows))


if __name__ == "__main__":
    main()
