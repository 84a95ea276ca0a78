"""Measures a long prompt's TTFT on an idle mesh, beside an aggregated worker on one core."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from results import Table
from servers import Server, pdmesh_up, running, thread_cpu_seconds
from tables import paired_ratio, spread, table
from workloads import measure

from pdmesh.bench.load import LoadGenerator
from pdmesh.runtime.cores import this_machine

PROMPT_TOKENS = 1024
TURNS_PER_RUN = 10
AGGREGATED = "aggregated, one core"
DISAGGREGATED = "1P1D, `borrow_cores=false`"
SHARING_CORES = "1P1D"


@dataclass(frozen=True)
class Sample:
    ttft_s: float
    compute_s: float
    """The CPU time of the thread that computed the prompt."""


async def _sample(server: Server, is_aggregated: bool, load: LoadGenerator) -> Sample:
    before = thread_cpu_seconds(server.children())
    timing = await load.request(PROMPT_TOKENS, 2)
    after = thread_cpu_seconds(server.children())
    compute_s = max(seconds - before.get(thread, 0) for thread, seconds in after.items())
    if is_aggregated:  # The same thread also computed the second token.
        compute_s -= sum(timing.itls_s)
    return Sample(timing.ttft_s, compute_s)


def _options() -> dict[str, list[str]]:
    """The aggregated worker gets the core that the prefill worker has in the other meshes."""
    first_core = this_machine().cores[0]
    aggregated = ["--set", "gateway.local_prefill=fallback", "--prefill", "0"]
    aggregated += ["--set", f"decode.cpus={first_core[0]}", "--set", "decode.num_threads=1"]
    return {
        AGGREGATED: aggregated,
        DISAGGREGATED: ["--set", "workers.borrow_cores=false"],
        SHARING_CORES: [],
    }


def compare(model: str, turns: int) -> Table:
    ttfts_ms: dict[str, list[float]] = defaultdict(list)
    overheads_ms: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(running(pdmesh_up(model, *options), "/ready"))
            for name, options in _options().items()
        }
        for turn in range(1 + turns):
            for name in sorted(servers, reverse=turn % 2 == 1):
                workload = partial(_sample, servers[name], name == AGGREGATED)
                sample = measure(servers[name].url, model, turn, workload)
                if turn > 0:  # The first turn only warms the servers up.
                    ttfts_ms[name].append(1e3 * sample.ttft_s)
                    overheads_ms[name].append(1e3 * (sample.ttft_s - sample.compute_s))
    rows = [
        [
            name,
            spread(ttfts_ms[name]),
            "" if name == AGGREGATED else paired_ratio(ttfts_ms[name], ttfts_ms[AGGREGATED]),
            # With shared cores, no single thread computes the prompt.
            "" if name == SHARING_CORES else spread(overheads_ms[name]),
        ]
        for name in servers
    ]
    return table([Path(model).name, "TTFT, ms", "ratio", "TTFT less compute, ms"], rows)
