"""Measures pdmesh's engine, llama.cpp's and OpenVINO's, without servers, taking turns on one core.

A peer has several configurations of each width. All get a first turn, and only those that come near
that peer's best go on.
"""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import serving_labels as labels
from precisions import BFLOAT16, DEFAULT, PRECISIONS, Precision, gguf
from results import Cell, Table
from servers import THIS_CHECKOUT
from tables import ratio, spread, table

from pdmesh.config.settings import DecodeSettings
from pdmesh.models.select import fetch
from pdmesh.runtime.cores import this_machine

PDMESH = "pdmesh"
LLAMA = "llama.cpp"
OPENVINO = "OpenVINO"
NEAR_THE_BEST = 0.97
OPENVINO_TYPES = ("F16", "Q8_0", "Q4_0")
"""It computes on an F16 file in bfloat16 where the CPU has that."""


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt_tokens: int
    steps: int

    def figure(self, prefill_rate: float, decode_rate: float) -> float:
        return prefill_rate if self.steps == 1 else decode_rate


CASES = [Case("prompt", 1, 512, 1), Case("1 stream", 1, 128, 32), Case("8 streams", 8, 64, 32)]
Measure = Callable[[Case], float]


@dataclass(frozen=True)
class Contender:
    engine: str
    weights: str
    """A precision's name for pdmesh, and a GGUF type for a peer."""
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.engine} {self.weights}" + (f", {self.variant}" if self.variant else "")


def _on_last_core(command: Iterable[str]) -> list[str]:
    return ["taskset", "-c", str(this_machine().cores[-1][0]), *command]


def _resident(command: list[str], stack: ExitStack) -> Measure:
    """Starts a script that loads its model once, and then measures each case that it reads."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(_on_last_core(command), text=True, **pipes))

    def measure(case: Case) -> float:
        print(case.streams, case.prompt_tokens, case.steps, file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith("rates "):
                return case.figure(*map(float, line.split()[1:]))
        sys.exit(f"{' '.join(command)} has ended")

    for case in CASES:  # A first turn at each size of batch is slow, and doesn't count.
        measure(Case("warm-up", case.streams, 16, 2))
    return measure


def _llama_rate(peers_dir: Path, file: str, flash_attention: str, case: Case) -> float:
    command = [str(peers_dir / "llama/llama-batched-bench"), "-m", file, "-fa", flash_attention]
    command += ["-t", "1", "-c", "2048", "--output-format", "jsonl"]
    command += ["-npl", str(case.streams), "-npp", str(case.prompt_tokens), "-ntg", str(case.steps)]
    output = subprocess.run(_on_last_core(command), capture_output=True, text=True, check=True)
    figures = json.loads(next(line for line in output.stdout.splitlines() if line.startswith("{")))
    return case.figure(figures["speed_pp"], figures["speed_tg"])


class Comparison:
    """It remembers which of the peers' variants have lost, so that later models skip them."""

    def __init__(self, peers_dir: Path, runs: int) -> None:
        self._peers_dir = peers_dir
        self._runs = runs
        self._losers: set[Contender] = set()

    def _start(self, model: str, contender: Contender, stack: ExitStack) -> Measure:
        if contender.engine == PDMESH:
            (precision,) = (each for each in PRECISIONS if each.name == contender.weights)
            options = ["--model", model, "--settings", json.dumps(precision.settings)]
            return _resident(THIS_CHECKOUT.benchmark("engine.py", *options), stack)
        file = gguf(self._peers_dir, model, contender.weights)
        if contender.engine == LLAMA:
            return partial(_llama_rate, self._peers_dir, file, contender.variant.split()[-1])
        script = THIS_CHECKOUT.root / "benchmarks/openvino_engine.py"
        command = [str(self._peers_dir / "openvino/bin/python"), str(script), "--model", file]
        return _resident([*command, "--attention", contender.variant], stack)

    def _measure(
        self, model: str, contenders: list[Contender]
    ) -> dict[Case, dict[Contender, list[float]]]:
        rates: dict[Case, dict[Contender, list[float]]] = {
            case: defaultdict(list) for case in CASES
        }
        with ExitStack() as stack:
            measures = {each: self._start(model, each, stack) for each in contenders}
            for run in range(self._runs):
                for case, found in rates.items():
                    for contender in _leaders(found) if run else contenders:
                        found[contender].append(measures[contender](case))
                        rate = found[contender][-1]
                        print(
                            f"run {run + 1}, {case.name}, {contender}: {rate:.1f}", file=sys.stderr
                        )
        leaders = {each for found in rates.values() for each in _leaders(found)}
        weights_with_leader = {(each.engine, each.weights) for each in leaders}
        self._losers |= {
            each
            for each in set(contenders) - leaders
            if (each.engine, each.weights) in weights_with_leader
        }
        return rates

    def compare(self, model: str) -> Table:
        """A mixture of experts is compared only in 16 bits, and OpenVINO can't load its file."""
        has_experts = bool(fetch(DecodeSettings(model=model))[1].experts)
        precisions = [DEFAULT, BFLOAT16] if has_experts else PRECISIONS
        engines = [LLAMA] if has_experts else [LLAMA, OPENVINO]
        rows = []
        for gguf_types in dict.fromkeys(each.gguf_types for each in precisions):
            own = [each for each in precisions if each.gguf_types == gguf_types]
            contenders = [Contender(PDMESH, each.name) for each in own]
            contenders += [each for each in _peers(engines, gguf_types) if each not in self._losers]
            rates = self._measure(model, contenders)
            rows += [_row(each, case, rates[case], engines) for each in own for case in CASES]
        header = [f"{Path(model).name}, tokens/s", PDMESH, *engines, labels.BEST_PEER, labels.RATIO]
        return table(header, rows)


def _peers(engines: list[str], gguf_types: Iterable[str]) -> list[Contender]:
    peers = []
    for gguf_type in gguf_types:
        peers += [Contender(LLAMA, gguf_type, variant) for variant in ("-fa on", "-fa off")]
        if OPENVINO in engines and gguf_type in OPENVINO_TYPES:
            peers += [Contender(OPENVINO, gguf_type, variant) for variant in ("paged", "stateful")]
    return peers


def _leaders(rates: dict[Contender, list[float]]) -> list[Contender]:
    """Returns pdmesh's contenders, and each peer's that were near its best in the first run."""
    leaders = []
    for contender, own in rates.items():
        best = max(found[0] for other, found in rates.items() if other.engine == contender.engine)
        if contender.engine == PDMESH or own[0] >= NEAR_THE_BEST * best:
            leaders.append(contender)
    return leaders


def _row(
    precision: Precision, case: Case, rates: dict[Contender, list[float]], engines: list[str]
) -> list[Cell]:
    def fastest(contenders: Iterable[Contender]) -> Contender:
        return max(contenders, key=lambda each: statistics.median(rates[each]))

    ours = rates[Contender(PDMESH, precision.name)]
    bests = [fastest(each for each in _leaders(rates) if each.engine == name) for name in engines]
    best = fastest(bests)
    peer_cells = [spread(rates[each]) for each in bests]
    name = f"{precision.name}, {case.name}"
    return [name, spread(ours), *peer_cells, str(best), ratio(ours, rates[best])]
