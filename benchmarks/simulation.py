"""Compares `pdmesh simulate` and `plan` with real runs, and times the simulator.

SHARED_DATA must name a folder with Azure's conversation trace. What is already in --folder is not
measured again, so the simulator can be changed and compared with the same real runs.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml
from precisions import DEFAULT, EIGHT_BIT, Precision
from results import Cell, Table
from servers import THIS_CHECKOUT
from tables import number, publish, table

from pdmesh.bench import ranking, results
from pdmesh.bench.traces import Trace
from pdmesh.client.gateway import Json

TRACE = "traces/azure-2023/conv_first2000.csv"
SEED = 2027
SPLITS = {"2 aggregated": 0, "1P1D": 1}
"""The number of prefill workers, of two, by the name that `plan` gives the split."""
FIGURES = {
    "tokens/s": "output_tokens_per_s",
    "TTFT, ms": "first_token_p50_ms",
    "ITL, ms": "gap_p50_ms",
}
TIMED_WORKERS = 16
TIMED_CASES = ((DEFAULT, 10, 8), (EIGHT_BIT, 10, 0), (EIGHT_BIT, 10, 6), (EIGHT_BIT, 100, 6))
"""Each has a precision, the trace's minutes and the prefill workers. Only in 8 bits do the workers
keep up with the trace, and faster workers take more steps."""


@dataclass(frozen=True)
class Workload:
    name: str
    benchmark: Json
    ttft_limit_ms: int = 3000
    gap_limit_ms: int = 150
    """Aggregated workers pace their prompts to two thirds of this, as they do by default."""


def workloads(trace: Path) -> dict[str, list[Workload]]:
    """Each point takes 15 to 20 s on two cores."""

    def closed(input_len: int, output_len: int, concurrency: int, requests: int) -> Json:
        lengths = {"input_len": input_len, "output_len": output_len, "length_ratio": 0.75}
        return lengths | {"concurrency": concurrency, "requests": requests}

    def arriving(input_len: int, output_len: int, rate: float, requests: int) -> Json:
        lengths = {"input_len": input_len, "output_len": output_len, "length_ratio": 0.75}
        return lengths | {"rate": rate, "requests": requests}

    def azure(context_length: int) -> Json:
        scaled = {"long_rows": "scale", "context_length": context_length}
        return scaled | {"trace": str(trace), "requests": 20}

    return {
        "SmolLM2-135M-Instruct": [
            Workload("chat", closed(256, 64, 8, 56)),
            Workload("long prompts", closed(768, 16, 4, 30)),
            Workload("tight limits", arriving(320, 96, 1.6, 28), 1500, 54),
            Workload("Azure", azure(1024)),
        ],
        "SmolLM2-360M-Instruct": [
            Workload("chat", closed(128, 32, 8, 48)),
            Workload("long answers", closed(32, 128, 24, 48)),
            Workload("tight limits", arriving(160, 48, 1.0, 18), 1500, 78),
            Workload("Azure", azure(384)),
        ],
    }


def pdmesh(*arguments: object) -> float:
    """Runs a command, and returns how long it took."""
    started = time.monotonic()
    command = THIS_CHECKOUT.pdmesh(*map(str, arguments))
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.monotonic() - started


def write_recipe(file: Path, model: str, prefills: int, decodes: int, **sections: Json) -> Path:
    recipe = {
        "version": 1,
        "model": f"HuggingFaceTB/{model}",
        "prefill": {"count": prefills},
        "decode": {"count": decodes},
        **sections,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(yaml.safe_dump(recipe))
    return file


class Measurements:
    """One model's costs and real runs."""

    def __init__(self, folder: Path, model: str, precision: Precision = DEFAULT) -> None:
        self.model = model
        self.settings = precision.settings
        self._folder = folder / f"{model}-{precision.name}"

    def costs(self, *options: object) -> Path:
        file = self._folder / "costs.json"
        if not file.exists():
            recipe = write_recipe(
                self._folder / "1p1d.yaml", self.model, 1, 1, workers=self.settings
            )
            took_s = pdmesh("calibrate", recipe, "--output", file, *options)
            print(f"calibrated {self._folder.name} in {took_s:.0f} s", flush=True)
        return file

    def recipe(self, workload: Workload, split: str) -> Path:
        limits = {"ttft_limit_ms": workload.ttft_limit_ms, "gap_limit_ms": workload.gap_limit_ms}
        return write_recipe(
            self._folder / f"{results.slug(f'{workload.name} {split}')}.yaml",
            self.model,
            SPLITS[split],
            2 - SPLITS[split],
            workers={"target_gap_ms": workload.gap_limit_ms * 2 // 3},
            benchmark=workload.benchmark | limits | {"seed": SEED},
        )

    def real(self, workload: Workload) -> dict[str, Json]:
        runs = {}
        for split in SPLITS:
            recipe = self.recipe(workload, split)
            folder = recipe.with_suffix("")
            if not results.has_passed(folder):
                pdmesh("run", recipe, "--output", folder)
            runs[split] = results.read(folder) | {"name": split}
        return runs

    def planned(self, workload: Workload) -> dict[str, Json]:
        recipe = self.recipe(workload, "1P1D")
        with tempfile.TemporaryDirectory() as folder:
            pdmesh("plan", recipe, "--costs", self.costs(), "--output", folder)
            runs = map(results.read, results.variants_in(Path(folder)))
            return {run["name"]: run for run in runs}


def point_of(run: Json) -> Json:
    (point,) = run["benchmark"]["points"]
    return point


def best_of(runs: dict[str, Json]) -> str:
    (ranked,) = ranking.rank(list(runs.values()))
    if all(entry.has_kept_up for entry in ranked.entries):
        return "both keep up"
    return ranked.entries[0].result["name"]


def accuracy(cases: list[tuple[Measurements, Workload]]) -> list[Table]:
    points: list[list[Cell]] = []
    picks: list[list[Cell]] = []
    errors: dict[str, list[float]] = {title: [] for title in FIGURES}
    for measurements, workload in cases:
        name = f"{measurements.model.split('-')[1]}, {workload.name}"
        real = measurements.real(workload)
        planned = measurements.planned(workload)
        goodputs: list[Cell] = []
        for split in SPLITS:
            row: list[Cell] = [f"{name}, {split}"]
            for title, key in FIGURES.items():
                measured = point_of(real[split])[key]
                errors[title].append(100 * (point_of(planned[split])[key] / measured - 1))
                row += [number(measured, 0 if measured >= 100 else 1), number(errors[title][-1], 1)]
            points.append(row)
            goodputs += [
                number(point_of(runs[split])["goodput_per_s"], 2) for runs in (real, planned)
            ]
        picks.append([name, *goodputs, best_of(real), best_of(planned)])
    summary = [
        [label, *(number(total(list(map(abs, each))), 1) for each in errors.values())]
        for label, total in (("mean", statistics.mean), ("largest", max))
    ]
    figure_titles = [text for title in FIGURES for text in (title, "error, %")]
    split_titles = [text for split in SPLITS for text in (split, "simulated")]
    return [
        table([f"Error over {len(points)} points, %", "throughput", "TTFT", "ITL"], summary),
        table(["Real runs", *figure_titles], points),
        table(["Goodput, requests/s", *split_titles, "really best", "`plan`'s choice"], picks),
    ]


def repeated_trace(trace: Path, minutes: int, file: Path) -> int:
    """Writes the trace again and again until it is this long. Returns its number of rows."""
    requests = Trace(trace, None).fit(None, "error").requests
    lap_s = requests[-1].due_s * (1 + 1 / len(requests))
    rows = (
        {
            "timestamp": 1e3 * (lap * lap_s + request.due_s),
            "input_length": request.input_len,
            "output_length": request.output_len,
        }
        for lap in itertools.count()
        for request in requests
    )
    kept = list(itertools.takewhile(lambda row: row["timestamp"] < minutes * 60_000, rows))
    file.write_text("\n".join(map(json.dumps, kept)))
    return len(kept)


def speed(stored: Path, model: str, trace: Path) -> Table:
    rows: list[list[Cell]] = []
    for precision, minutes, prefills in TIMED_CASES:
        measurements = Measurements(stored, model, precision)
        costs = measurements.costs("--seconds", 0)  # Here their accuracy doesn't matter.
        decodes = TIMED_WORKERS - prefills
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            num_rows = repeated_trace(trace, minutes, folder / "trace.jsonl")
            sections = {
                "workers": measurements.settings,
                "benchmark": {"trace": str(folder / "trace.jsonl")},
            }
            recipe = write_recipe(folder / "recipe.yaml", model, prefills, decodes, **sections)
            took_s = pdmesh("simulate", recipe, "--costs", costs, "--output", folder / "results")
            point = point_of(results.read(folder / "results"))
        split = f"{prefills}P{decodes}D" if prefills else f"{decodes} aggregated"
        num_tokens = point["output_tokens_per_s"] * point["duration_s"]
        figures = number(num_rows), number(num_tokens), number(took_s, 1)
        rows.append([f"{minutes} minutes, {split}, {precision.name}", *figures])
    return table(["Azure's conversation trace", "requests", "output tokens", "time, s"], rows)


def main() -> None:
    trace = Path(os.environ.get("SHARED_DATA", ""), TRACE)
    by_model = workloads(trace)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("results/simulation"))
    parser.add_argument("--parts", nargs="+", choices=["accuracy", "speed"])
    parser.add_argument("--measure", choices=by_model, help="only fill the folder for this model")
    args = parser.parse_args()
    if not trace.is_file():
        sys.exit(f"{trace} is missing; set SHARED_DATA to the folder that has {TRACE}")
    cases = []
    parts = args.parts or ["accuracy", "speed"]
    if "accuracy" in parts:
        for model in [args.measure] if args.measure else by_model:
            measurements = Measurements(args.folder, model)
            measurements.costs()  # The runs follow at once, since a machine's speed drifts.
            for workload in by_model[model]:
                measurements.real(workload)
                cases.append((measurements, workload))
    if args.measure:
        return
    if cases:
        publish("simulation", *accuracy(cases), runs=1)
    if "speed" in parts:
        publish("simulation-speed", speed(args.folder, next(iter(by_model)), trace), runs=1)


if __name__ == "__main__":
    main()
