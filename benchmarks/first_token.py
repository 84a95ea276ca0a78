"""A long prompt's first token on an idle mesh, beside an aggregated worker on one core."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import peers
import psutil
from servers import Server, pdmesh_up, running
from tables import paired_ratio, spread, table
from workloads import measure

from pdmesh.bench.load import Load
from pdmesh.launch.cores import this_machine

PROMPT_TOKENS, TURNS = 1024, 10
ALONE, MESH, BORROWING = "aggregated, one core", "1 + 1, `borrow_cores=false`", "1 + 1"


def _thread_times(server: Server) -> dict[int, float]:
    family = psutil.Process(server.pid).children(recursive=True)
    return {t.id: t.user_time + t.system_time for process in family for t in process.threads()}


async def _turn(server: Server, is_aggregated: bool, load: Load) -> tuple[float, float]:
    """Seconds until the first token, and the CPU time of the thread that computed the prompt."""
    before = _thread_times(server)
    timing = await load.request(PROMPT_TOKENS, 2)
    busiest_s = max(now - before.get(thread, 0) for thread, now in _thread_times(server).items())
    second_token_s = sum(timing.gaps_s) if is_aggregated else 0.0
    return timing.first_token_s, busiest_s - second_token_s


def compare(model: str, runs: int) -> str:
    """The aggregated worker has the prefill worker's core."""
    core = ["--set", f"decode.cpus={this_machine().cores[0][0]}", "--set", "decode.num_threads=1"]
    options = {
        ALONE: ["--set", "gateway.local_prefill=fallback", "--prefill", "0", *core],
        MESH: [*peers.TUNED, "--set", "workers.borrow_cores=false"],
        BORROWING: peers.TUNED,
    }
    totals: dict[str, list[float]] = defaultdict(list)
    outside: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(running(pdmesh_up(model, *own), "/ready"))
            for name, own in options.items()
        }
        for seed in range(1 + runs * TURNS):
            for name in sorted(servers, reverse=bool(seed % 2)):
                turn = partial(_turn, servers[name], name == ALONE)
                total_s, computing_s = measure(servers[name].url, model, seed, turn)
                if seed:
                    totals[name].append(1e3 * total_s)
                    outside[name].append(1e3 * (total_s - computing_s))
    rows = [
        [
            name,
            spread(totals[name]),
            "" if name == ALONE else paired_ratio(totals[name], totals[ALONE]),
            "" if name == BORROWING else spread(outside[name]),
        ]
        for name in options
    ]
    return table([Path(model).name, "first token, ms", "ratio", "of it not computing, ms"], rows)
