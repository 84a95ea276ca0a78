"""Runs `pdmesh bench transfer` on each transport and cache size, and publishes its figures."""

import argparse
import json
import os
import subprocess
from dataclasses import dataclass

from results import Cell, Table
from servers import THIS_CHECKOUT
from tables import number, publish, table

CACHES = {
    "large": "Large: 32 layers, 8 KV heads of 128; 2 MiB pages",
    "small": "Small: 8 layers, 4 KV heads of 64; 128 KiB pages",
}
UNSTAGED_SUFFIX = ", slices"


@dataclass(frozen=True)
class Link:
    title: str
    transport: str
    is_tcp: bool


LINKS = [
    Link("Mooncake TCP", "mooncake_tcp", is_tcp=True),
    Link("NIXL TCP", "nixl", is_tcp=True),
    Link("NIXL same host", "nixl", is_tcp=False),
]
TCP_LINKS = [link for link in LINKS if link.is_tcp]


@dataclass(frozen=True)
class Handoff:
    num_ranges: int
    gb_per_s: float
    ratio_to_block: float


Measurements = dict[Link, dict[str, Handoff]]
"""One cache's handoffs, by link and then by case."""


def measure(link: Link, cache: str, tokens: int, runs: int) -> dict[str, Handoff]:
    command = THIS_CHECKOUT.pdmesh("bench", "transfer", "--json", "--cache", cache)
    command += ["--transport", link.transport, "--tokens", str(tokens), "--runs", str(runs)]
    environment = dict(os.environ)
    if link.is_tcp:
        command.append("--slices")
        environment["UCX_TLS"] = "tcp"
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    report = json.loads(output.splitlines()[-1])
    return {
        case["case"]: Handoff(case["ranges"], case["gb_per_s"], case["ratio"])
        for case in report["cases"]
    }


def bandwidth_table(cache: str, measurements: Measurements) -> Table:
    header = [CACHES[cache]]
    for link in LINKS:
        header += [f"{link.title}, GB/s", "ratio"]
    rows = []
    for case in measurements[LINKS[0]]:
        if case.endswith(UNSTAGED_SUFFIX):
            continue
        row: list[Cell] = [case]
        for link in LINKS:
            handoff = measurements[link][case]
            row += [number(handoff.gb_per_s, digits=2), number(handoff.ratio_to_block, digits=2)]
        rows.append(row)
    return table(header, rows)


def unstaged_table(by_cache: dict[str, Measurements]) -> Table:
    rows = []
    for cache, measurements in by_cache.items():
        handoffs = measurements[TCP_LINKS[0]]
        for case, staged in handoffs.items():
            unstaged_case = case + UNSTAGED_SUFFIX
            if unstaged_case not in handoffs:
                continue
            row: list[Cell] = [f"{cache}, {case}", number(staged.num_ranges)]
            row.append(number(handoffs[unstaged_case].num_ranges))
            for link in TCP_LINKS:
                row.append(number(measurements[link][unstaged_case].gb_per_s, digits=3))
            rows.append(row)
    header = ["", "ranges, staged", "ranges, unstaged"]
    header += [f"unstaged over {link.title}, GB/s" for link in TCP_LINKS]
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--runs", type=int, default=21)
    args = parser.parse_args()
    by_cache = {}
    for cache in CACHES:
        by_cache[cache] = {link: measure(link, cache, args.tokens, args.runs) for link in LINKS}
    bandwidths = [bandwidth_table(cache, found) for cache, found in by_cache.items()]
    publish("transfers", *bandwidths, runs=args.runs)
    publish("unstaged", unstaged_table(by_cache), runs=1)


if __name__ == "__main__":
    main()
