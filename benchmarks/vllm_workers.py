"""Measures two vLLM workers in a mesh, beside the same two under vLLM's connector and router."""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import peers
import psutil
from results import ROOT
from servers import Server, cpu_seconds, pdmesh_up, running
from tables import paired_ratio, publish, spread, table
from workloads import measure

from pdmesh.bench.load import LoadGenerator
from pdmesh.config.settings import DEFAULT_MODEL

MESH = "pdmesh"
OWN = "vLLM's `NixlConnector` and vllm-router"
FIGURES = ["chat, tokens/s", "chat TTFT, ms", "TTFT alone, ms", "idle worker, % of a core"]
LONE_REQUESTS = 5
IDLE_S = 5.0
ONE_PROCESS = ["VLLM_ENABLE_V1_MULTIPROCESSING=0", "VLLM_CPU_OMP_THREADS_BIND=nobind"]
ONE_PROCESS += ["OMP_NUM_THREADS=1"]
"""pdmesh gives these to its vLLM workers on a CPU, so the other two get them as well."""
MESH_SETTINGS = {
    "workers.engine": "vllm",
    "workers.engine_args": "--enforce-eager --kv-cache-memory-bytes 1073741824",
    "workers.context_length": 2048,
    "workers.transport": "nixl",
    # The mesh is frozen between its turns.
    "bootstrap.lease_s": 3600,
    "gateway.heartbeat_timeout_s": 3600,
    "decode.heartbeat_timeout_s": 3600,
    "workers.watchdog_timeout_s": 3600,
}


def _start_mesh(programs: Path, model: str, stack: ExitStack) -> Server:
    settings = MESH_SETTINGS | {"workers.engine_python": programs / "python"}
    options = [f"--set={name}={value}" for name, value in settings.items()]
    return stack.enter_context(running(pdmesh_up(model, *options), "/ready"))


def _with_children(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _idle_percent(workers: list[list[psutil.Process]]) -> float:
    """Returns the CPU use of the busier worker, with all of its processes."""
    time.sleep(IDLE_S / 2)
    before = [cpu_seconds(worker) for worker in workers]
    time.sleep(IDLE_S)
    used = [cpu_seconds(worker) - start for worker, start in zip(workers, before, strict=True)]
    return 100 * max(used) / IDLE_S


async def _workload(load: LoadGenerator) -> list[float]:
    chat = await load.chat()
    alone = [(await load.request(256, 2)).ttft_s for _ in range(LONE_REQUESTS)]
    ttfts_s = chat["median_first_token_s"], statistics.median(alone)
    return [chat["output_tokens_per_s"], *(1e3 * ttft_s for ttft_s in ttfts_s)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=ROOT / ".tools/vllm/bin")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=4)
    args = parser.parse_args()
    samples: dict[str, list[list[float]]] = defaultdict(list)
    with ExitStack() as stack:
        own = peers.start_vllm(args.programs, args.model, "float32", stack, ONE_PROCESS)
        turns = {OWN: peers.routed_turn(args.programs, own, stack)}
        mesh = _start_mesh(args.programs, args.model, stack)
        turns[MESH] = peers.frozen_between_turns([mesh], stack)
        services = psutil.Process(mesh.pid).children()
        workers = {
            OWN: [server.processes() for server in own],
            MESH: [_with_children(each) for each in services if "--engine=vllm" in each.cmdline()],
        }
        for run in range(args.runs):
            for name in sorted(turns, reverse=run % 2 == 1):
                with turns[name]() as url:
                    figures = measure(url, args.model, run, _workload)
                    samples[name].append([*figures, _idle_percent(workers[name])])
                print(f"run {run + 1}, {name}: {samples[name][-1]}", file=sys.stderr)
    columns = {name: list(zip(*runs, strict=True)) for name, runs in samples.items()}
    rows = [[name, *map(spread, columns[name])] for name in (MESH, OWN)]
    ratios = map(paired_ratio, columns[MESH][:-1], columns[OWN][:-1])
    rows.append(["ratio", *ratios, ""])
    name = Path(args.model).name
    publish(f"vllm-workers {name}", table([name, *FIGURES], rows), runs=args.runs)


if __name__ == "__main__":
    main()
