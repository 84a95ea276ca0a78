"""Measures pdmesh beside llama.cpp and OpenVINO GenAI, taking turns on the same cores."""

import argparse
import itertools
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import one_core
import peers
import serving_labels as labels
import ttft
from goodput import goodput
from one_core import NEAR_THE_BEST
from precisions import BFLOAT16, DEFAULT, EIGHT_BIT
from results import Cell, Table
from tables import publish, ratio, spread, table
from workloads import measure

from pdmesh.bench.load import LoadGenerator
from pdmesh.config.settings import DEFAULT_MODEL

HEADLINE_PARTS = ["one-core", "serving"]
PARTS = [*HEADLINE_PARTS, "ttft", "goodput"]
SERVED_PRECISIONS = [DEFAULT, BFLOAT16, EIGHT_BIT]
TUNED_OPTIONS = ["--set=gateway.local_prefill=auto", "--set=decode.hold_first_token=true"]
SMALL_BATCH_SERVERS = [labels.llama(each, labels.SMALL_BATCH) for each in DEFAULT.gguf_types]

Samples = dict[str, list[float]]
"""Each server's figure in each run."""


def take_turns(servers: dict[str, peers.Turn], runs: int) -> Iterator[tuple[int, str, peers.Turn]]:
    """Yields the run's number, and the name and turn of each server in it."""
    for run in range(runs):
        for name, turn in servers.items():
            yield run, name, turn


def fresh_seeds() -> Iterator[int]:
    """Each workload gets a seed of its own, so that no prompt is sent twice."""
    return itertools.count(random.getrandbits(32))


def serving_turns(peers_dir: Path, model: str) -> dict[str, peers.Turn]:
    turns = {labels.pdmesh(each.name): peers.pdmesh_turn(model, each) for each in SERVED_PRECISIONS}
    turns[labels.pdmesh("float32, tuned")] = peers.pdmesh_turn(model, DEFAULT, *TUNED_OPTIONS)
    for gguf_type in (*DEFAULT.gguf_types, *EIGHT_BIT.gguf_types):
        turns[labels.llama(gguf_type)] = peers.llama_turn(peers_dir, model, gguf_type)
    for gguf_type in DEFAULT.gguf_types:
        name = labels.llama(gguf_type, labels.SMALL_BATCH)
        turns[name] = peers.llama_turn(peers_dir, model, gguf_type, labels.SMALL_BATCH)
    return turns


def leads(throughputs: Samples, max_itls_ms: Samples) -> Table:
    """Compares each precision with llama-server's best configuration of the same width."""
    rows: list[list[Cell]] = []
    for precision in SERVED_PRECISIONS:
        ours = labels.pdmesh(precision.name)
        rivals = map(labels.llama, precision.gguf_types)
        best = max(rivals, key=lambda name: statistics.median(throughputs[name]))
        rows.append([f"chat, {precision.name}", best, ratio(throughputs[ours], throughputs[best])])
    best = min(SMALL_BATCH_SERVERS, key=lambda name: statistics.median(max_itls_ms[name]))
    ours = labels.pdmesh(DEFAULT.name)
    rows.append([f"max ITL, {DEFAULT.name}", best, ratio(max_itls_ms[best], max_itls_ms[ours])])
    return table(["pdmesh's lead", labels.BEST_PEER, labels.RATIO], rows)


def has_lost(name: str, throughputs: Samples, max_itls_ms: Samples) -> bool:
    """Whether llama-server's other 16-bit type did clearly better in the first run."""
    plain = [labels.llama(each) for each in DEFAULT.gguf_types]
    if name in plain:
        return throughputs[name][0] < NEAR_THE_BEST * max(throughputs[each][0] for each in plain)
    if name in SMALL_BATCH_SERVERS:
        best_ms = min(max_itls_ms[each][0] for each in SMALL_BATCH_SERVERS)
        return NEAR_THE_BEST * max_itls_ms[name][0] > best_ms
    return False


def compare_serving(servers: dict[str, peers.Turn], model: str, runs: int) -> list[Table]:
    throughputs: Samples = defaultdict(list)
    max_itls_ms: Samples = defaultdict(list)
    ttfts_s: Samples = defaultdict(list)
    seeds = fresh_seeds()
    for run, name, turn in take_turns(servers, runs):
        if run and has_lost(name, throughputs, max_itls_ms):
            continue
        with turn() as url:
            interference = measure(url, model, next(seeds), LoadGenerator.interference)
            # With small batches chat is slow, and no ratio uses it.
            if run == 0 or name not in SMALL_BATCH_SERVERS:
                chat = measure(url, model, next(seeds), LoadGenerator.chat)
                throughputs[name].append(chat["output_tokens_per_s"])
        print(f"run {run + 1}, {name}: {interference}, {throughputs[name]}", file=sys.stderr)
        max_itls_ms[name].append(interference["longest_gap_ms"])
        ttfts_s[name].append(interference["long_prompt_first_token_s"])
    header = [Path(model).name, labels.CHAT, labels.MAX_ITL, labels.LONG_PROMPT_TTFT]
    columns = (throughputs, max_itls_ms, ttfts_s)
    rows = [[name, *(spread(column[name]) for column in columns)] for name in servers]
    return [table(header, rows), leads(throughputs, max_itls_ms)]


def compare_goodput(
    servers: dict[str, peers.Turn], model: str, runs: int, min_requests: int
) -> Table:
    rates: Samples = defaultdict(list)
    seeds = fresh_seeds()
    for run, name, turn in take_turns(servers, runs):
        # The run's number seeds the arrivals, so that they are the same for every server.
        workload = partial(goodput, min_requests=min_requests, seed=run)
        with turn() as url:
            rate = measure(url, model, next(seeds), workload)
        print(f"run {run + 1}, {name}: {rate:.2f} requests/s", file=sys.stderr)
        rates[name].append(rate)
    ours = rates[labels.pdmesh(DEFAULT.name)]
    rows = [[name, spread(rates[name]), ratio(ours, rates[name])] for name in servers]
    return table([Path(model).name, "goodput, requests/s", "the default's lead"], rows)


def compare_servers(model: str, args: argparse.Namespace) -> None:
    name = Path(model).name
    servers = serving_turns(args.peers, model)
    if "serving" in args.parts:
        publish(f"serving {name}", *compare_serving(servers, model, args.runs), runs=args.runs)
    if "ttft" in args.parts:
        turns = args.runs * ttft.TURNS_PER_RUN
        publish(f"ttft {name}", ttft.compare(model, turns), runs=turns)
    if "goodput" in args.parts:
        of_8_bits = (labels.pdmesh(EIGHT_BIT.name), *map(labels.llama, EIGHT_BIT.gguf_types))
        of_16_bits = {each: turn for each, turn in servers.items() if each not in of_8_bits}
        rates = compare_goodput(of_16_bits, model, args.runs, args.goodput_requests)
        publish(f"goodput {name}", rates, runs=args.runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", type=Path, required=True, help="the folder that scripts/install-peers.sh filled"
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=[DEFAULT_MODEL],
        help="all run on one core, and only the first in the servers",
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=HEADLINE_PARTS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--goodput-requests", type=int, default=20, help="the fewest requests in a trial"
    )
    args = parser.parse_args()
    compare_servers(args.models[0], args)
    if "one-core" in args.parts:
        comparison = one_core.Comparison(args.peers, args.runs)
        for model in args.models:
            publish(f"one-core {Path(model).name}", comparison.compare(model), runs=args.runs)


if __name__ == "__main__":
    main()
