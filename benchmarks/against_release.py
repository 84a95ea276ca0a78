"""Compares the speed of this checkout and another, in alternating runs. It publishes nothing.

Each side runs its own servers, and one client from this checkout drives both. Every round starts
fresh servers, so the standard error also covers what varies from one start to the next. The
defaults take about 8 minutes on 2 quiet cores.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager
from functools import partial
from pathlib import Path

import control
import provenance
from free_mesh import free_mesh
from render import format_table
from results import Table
from servers import Checkout, pdmesh_up, running
from tables import paired_ratio, spread, table
from workloads import chat_throughput

from pdmesh.config.settings import DEFAULT_MODEL

Figures = dict[str, float]
Turn = Callable[[], Figures]
"""A turn measures one side's servers once."""
Benchmark = Callable[[Checkout], AbstractContextManager[Turn]]
"""A benchmark starts and warms up a checkout's servers, which stay idle between their turns."""
Samples = dict[str, list[float]]
"""One side's figures, by name, with a value for each round."""

THIS = "this"
OTHER = "other"
PARTS = ["chat", "control", "streaming"]


def find_checkout(python: str) -> Checkout:
    command = [python, "-c", "import pdmesh; print(pdmesh.__file__)"]
    try:
        package = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{python} must be an interpreter that can import pdmesh: {error}")
    root = Path(package.strip()).resolve().parent.parent
    if not (root / "benchmarks").is_dir():
        sys.exit(f"{python} has pdmesh in {root}, and an editable install of a checkout is needed")
    return Checkout(python, root)


@contextmanager
def chat(checkout: Checkout, model: str, requests: int) -> Iterator[Turn]:
    seeds = itertools.count()
    with running(pdmesh_up(model, checkout=checkout), "/ready") as server:
        chat_throughput(server.url, next(seeds), requests=1)
        yield lambda: {"chat, tokens/s": chat_throughput(server.url, next(seeds), requests)}


@contextmanager
def control_cost(checkout: Checkout, topology: str, requests: int) -> Iterator[Turn]:
    prompt_ids = itertools.count()
    with free_mesh(has_prefill=control.TOPOLOGIES[topology], checkout=checkout) as mesh:

        def turn() -> Figures:
            cost = control.request_cost(mesh, requests, prompt_ids)
            return {
                f"control, {topology}: TTFT, ms": cost.median_ttft_ms,
                f"control, {topology}: CPU of all processes, ms": sum(cost.cpu_ms.values()),
            }

        turn()
        yield turn


@contextmanager
def streaming(checkout: Checkout) -> Iterator[Turn]:
    """Each turn has a mesh of its own, since cancelling its streams would slow the next turn."""

    def turn() -> Figures:
        step_s = control.STREAMING_STEP_S
        with free_mesh(has_prefill=False, step_s=step_s, checkout=checkout) as mesh:
            (rate,) = control.streaming_rates(mesh, runs=1)
        return {"streaming through the gateway, tokens/s": rate.tokens_per_s}

    yield turn


def run_round(benchmark: Benchmark, checkouts: dict[str, Checkout]) -> dict[str, Figures]:
    """Returns each side's means over turns in the order A B B A, which cancels a steady drift."""
    measured: dict[str, list[Figures]] = defaultdict(list)
    with ExitStack() as stack:
        turns = {side: stack.enter_context(benchmark(each)) for side, each in checkouts.items()}
        for side in [*turns, *reversed(turns)]:
            measured[side].append(turns[side]())
    return {side: _means(figures) for side, figures in measured.items()}


def _means(turns: list[Figures]) -> Figures:
    return {name: statistics.mean(turn[name] for turn in turns) for name in turns[0]}


def compare(benchmarks: list[Benchmark], checkouts: dict[str, Checkout], rounds: int) -> Table:
    samples: dict[str, Samples] = {THIS: defaultdict(list), OTHER: defaultdict(list)}
    for round_index in range(rounds):
        order = [THIS, OTHER] if round_index % 2 == 0 else [OTHER, THIS]
        ordered = {side: checkouts[side] for side in order}
        for benchmark in benchmarks:
            for side, figures in run_round(benchmark, ordered).items():
                for name, value in figures.items():
                    samples[side][name].append(value)
                    print(f"round {round_index + 1}, {side}: {name}: {value:.2f}", file=sys.stderr)
    rows = []
    for name, ours in samples[THIS].items():
        theirs = samples[OTHER][name]
        rows.append([name, spread(ours), spread(theirs), paired_ratio(ours, theirs)])
    return table(["", THIS, OTHER, f"{THIS} / {OTHER} ± standard error"], rows)


def chosen_benchmarks(args: argparse.Namespace) -> list[Benchmark]:
    benchmarks: list[Benchmark] = []
    if "chat" in args.parts:
        benchmarks.append(partial(chat, model=args.model, requests=args.chat_requests))
    if "control" in args.parts:
        for name in control.TOPOLOGIES:
            benchmarks.append(partial(control_cost, topology=name, requests=args.control_requests))
    if "streaming" in args.parts:
        benchmarks.append(streaming)
    return benchmarks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the other checkout's interpreter: PATH/.venv/bin/python")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["chat", "control"])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the model for chat")
    parser.add_argument("--chat-requests", type=int, default=8, help="requests in a turn")
    parser.add_argument("--control-requests", type=int, default=200, help="requests in a turn")
    args = parser.parse_args()
    python = Path(args.python).absolute()  # The interpreter is a link, and must not be resolved.
    if Path(args.model).exists():
        args.model = str(Path(args.model).absolute())
    # In a checkout's root, `python -m pdmesh` would run that checkout's code on both sides.
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as empty_folder, chdir(empty_folder):
        checkouts = {THIS: find_checkout(sys.executable), OTHER: find_checkout(str(python))}
        for side, checkout in checkouts.items():
            print(f"{side}: {checkout.root} at {provenance.commit_of(checkout.root)}", flush=True)
        comparison = compare(chosen_benchmarks(args), checkouts, args.rounds)
    print(f"\n{format_table(comparison)}\n\n{provenance.this_cpu()}; rounds: {args.rounds}")


if __name__ == "__main__":
    main()
