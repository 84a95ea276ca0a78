"""pdmesh beside its peers, taking turns on the same cores. It rewrites docs/performance.md."""

import argparse
import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

import first_token
import one_core
import peers
from goodput import goodput
from tables import plot, publish, ratio, spread, table
from workloads import measure

from pdmesh.config.settings import DEFAULT_MODEL

T = TypeVar("T")

PARTS = ["one-core", "first-token", "serving", "goodput"]


def take_turns(
    servers: dict[str, peers.Turn],
    model: str,
    runs: int,
    *workloads: Callable[..., Awaitable[T]],
) -> dict[str, list[list[T]]]:
    """Each server's results, by workload and then by run. No prompt is sent twice."""
    results: dict[str, list[list[T]]] = defaultdict(lambda: [[] for _ in workloads])
    seeds = itertools.count(random.getrandbits(32))
    for run, (name, turn) in itertools.product(range(runs), servers.items()):
        with turn() as url:
            for found, workload in zip(results[name], workloads, strict=True):
                found.append(measure(url, model, next(seeds), partial(workload, run=run)))
                print(f"run {run + 1}, {name}: {found[-1]}", file=sys.stderr)
    return results


def serving(servers: dict[str, peers.Turn], model: str, runs: int) -> str:
    results = take_turns(
        servers, model, runs, lambda x, run: x.interference(), lambda x, run: x.chat()
    )
    points, rows = {}, []
    for name, (stalls, chats) in results.items():
        rates = [each["output_tokens_per_s"] for each in chats]
        gaps = [each["longest_gap_ms"] for each in stalls]
        points[name] = gaps, rates
        our_gaps, our_rates = points[peers.AUTO]
        firsts = [each["long_prompt_first_token_s"] for each in stalls]
        cells = [spread(rates), ratio(our_rates, rates), spread(gaps), ratio(gaps, our_gaps)]
        rows.append([name, *cells, spread(firsts)])
    title, lead = Path(model).name, "`auto`'s lead"
    header = ["chat, tokens/s", lead, "longest gap, ms", lead, "long prompt's first token, s"]
    return f"{table([title, *header], rows)}\n\n{plot(title.lower(), title, points)}"


def goodputs(servers: dict[str, peers.Turn], model: str, runs: int, requests: int) -> str:
    results = take_turns(servers, model, runs, lambda x, run: goodput(x, requests, run))
    (ours,) = results[peers.AUTO]
    rows = [[name, spread(rates), ratio(ours, rates)] for name, (rates,) in results.items()]
    return table([Path(model).name, "goodput, requests/s", "`auto`'s lead"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="as scripts/install-peers.sh")
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--goodput-runs", type=int, help="by default as --runs")
    parser.add_argument(
        "--goodput-requests", type=int, default=20, help="a trial has at least this"
    )
    parser.add_argument("--vllm-dtype", default="float32", help="bfloat16 suits some CPUs")
    args = parser.parse_args()
    for model in args.models:
        name = Path(model).name
        if "one-core" in args.parts:
            publish(f"one-core {name}", one_core.compare(args.peers, model, args.runs))
        if "first-token" in args.parts:
            publish(f"first-token {name}", first_token.compare(model, args.runs))
        if {"serving", "goodput"}.isdisjoint(args.parts):
            continue
        with ExitStack() as stack:
            servers = peers.pdmesh_turns(model) | peers.llama_turns(args.peers, model)
            servers[peers.VLLM] = peers.vllm_turn(args.peers, model, args.vllm_dtype, stack)
            if "serving" in args.parts:
                usual = {k: turn for k, turn in servers.items() if k != peers.llama_with(8)}
                publish(f"serving {name}", serving(usual, model, args.runs))
            if "goodput" in args.parts:
                runs = args.goodput_runs or args.runs
                text = goodputs(servers, model, runs, args.goodput_requests)
                publish(f"goodput {name}", text)


if __name__ == "__main__":
    main()
