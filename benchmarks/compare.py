"""Measures pdmesh beside llama.cpp and vLLM, taking turns on the same cores."""

import argparse
import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import one_core
import peers
import serving_labels as labels
import ttft
from goodput import goodput
from results import Table
from tables import publish, ratio, spread, table
from workloads import measure

from pdmesh.bench.load import LoadGenerator
from pdmesh.config.settings import DEFAULT_MODEL

PARTS = ["one-core", "ttft", "serving", "goodput"]
GOODPUT_ONLY = labels.llama_with_batch(8)


def take_turns(servers: dict[str, peers.Turn], runs: int) -> Iterator[tuple[int, str, peers.Turn]]:
    """Yields the run's number, and the name and turn of each server in it."""
    for run in range(runs):
        for name, turn in servers.items():
            yield run, name, turn


def fresh_seeds() -> Iterator[int]:
    """Each workload gets a seed of its own, so that no prompt is sent twice."""
    return itertools.count(random.getrandbits(32))


def compare_serving(servers: dict[str, peers.Turn], model: str, runs: int) -> Table:
    throughputs: dict[str, list[float]] = defaultdict(list)
    max_itls_ms: dict[str, list[float]] = defaultdict(list)
    ttfts_s: dict[str, list[float]] = defaultdict(list)
    seeds = fresh_seeds()
    for run, name, turn in take_turns(servers, runs):
        with turn() as url:
            interference = measure(url, model, next(seeds), LoadGenerator.interference)
            chat = measure(url, model, next(seeds), LoadGenerator.chat)
        print(f"run {run + 1}, {name}: {interference}, {chat}", file=sys.stderr)
        throughputs[name].append(chat["output_tokens_per_s"])
        max_itls_ms[name].append(interference["longest_gap_ms"])
        ttfts_s[name].append(interference["long_prompt_first_token_s"])
    header = [Path(model).name, labels.CHAT, labels.CHAT_LEAD]
    header += [labels.MAX_ITL, labels.MAX_ITL_LEAD, labels.LONG_PROMPT_TTFT]
    rows = [
        [
            name,
            spread(throughputs[name]),
            ratio(throughputs[labels.AUTO], throughputs[name]),
            spread(max_itls_ms[name]),
            ratio(max_itls_ms[name], max_itls_ms[labels.AUTO]),
            spread(ttfts_s[name]),
        ]
        for name in servers
    ]
    return table(header, rows)


def compare_goodput(
    servers: dict[str, peers.Turn], model: str, runs: int, min_requests: int
) -> Table:
    rates: dict[str, list[float]] = defaultdict(list)
    seeds = fresh_seeds()
    for run, name, turn in take_turns(servers, runs):
        # The run's number seeds the arrivals, so that they are the same for every server.
        workload = partial(goodput, min_requests=min_requests, seed=run)
        with turn() as url:
            rate = measure(url, model, next(seeds), workload)
        print(f"run {run + 1}, {name}: {rate:.2f} requests/s", file=sys.stderr)
        rates[name].append(rate)
    rows = [[name, spread(rates[name]), ratio(rates[labels.AUTO], rates[name])] for name in servers]
    return table([Path(model).name, "goodput, requests/s", "`auto`'s lead"], rows)


def compare_model(model: str, args: argparse.Namespace) -> None:
    subject = f"{Path(model).name} {args.label}".strip()
    if "one-core" in args.parts:
        engines = one_core.compare(args.peers, model, args.runs)
        publish(f"one-core {subject}", engines, runs=args.runs)
    if "ttft" in args.parts:
        turns = args.runs * ttft.TURNS_PER_RUN
        publish(f"ttft {subject}", ttft.compare(model, turns), runs=turns)
    if {"serving", "goodput"}.isdisjoint(args.parts):
        return
    with ExitStack() as stack:
        servers = peers.pdmesh_turns(model) | peers.llama_turns(args.peers, model)
        servers[labels.VLLM] = peers.vllm_turn(args.peers, model, args.vllm_dtype, stack)
        if "serving" in args.parts:
            chosen = {name: turn for name, turn in servers.items() if name != GOODPUT_ONLY}
            publish(f"serving {subject}", compare_serving(chosen, model, args.runs), runs=args.runs)
        if "goodput" in args.parts:
            runs = args.goodput_runs or args.runs
            rates = compare_goodput(servers, model, runs, args.goodput_requests)
            publish(f"goodput {subject}", rates, runs=runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, required=True, help="the folder that scripts/install-peers.sh filled"
    )
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--goodput-runs", type=int, help="by default the same as --runs")
    parser.add_argument(
        "--goodput-requests", type=int, default=20, help="the fewest requests in a trial"
    )
    parser.add_argument("--vllm-dtype", default="float32", help="bfloat16 suits some CPUs")
    parser.add_argument(
        "--label", default="", help="keeps a second CPU's tables apart from the main ones: avx2"
    )
    args = parser.parse_args()
    for model in args.models:
        compare_model(model, args)


if __name__ == "__main__":
    main()
