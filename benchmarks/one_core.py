"""Measures pdmesh's engine and llama.cpp's, without their servers, taking turns on one core."""

import json
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from peers import gguf
from results import Table
from servers import THIS_CHECKOUT
from tables import ratio, spread, table

from pdmesh.runtime.cores import this_machine


@dataclass(frozen=True)
class Case:
    streams: int
    prompt_tokens: int
    steps: int
    times_prefill: bool = False
    """The case's figure is the rate of its prefill, not of its decode steps."""
    quantisation: str = "F16"


CASES = {
    "prefill of 512 tokens": Case(streams=1, prompt_tokens=512, steps=1, times_prefill=True),
    "decode, 1 stream": Case(streams=1, prompt_tokens=128, steps=64),
    "decode, 8 streams": Case(streams=8, prompt_tokens=128, steps=32),
    "decode, 1 stream, 8-bit weights": Case(
        streams=1, prompt_tokens=128, steps=64, quantisation="Q8_0"
    ),
}
WEIGHT_DTYPES = {"F16": "auto", "Q8_0": "int8"}
"""pdmesh's `weight_dtype` for each of llama.cpp's quantisations."""
FLASH_ATTENTION = ["on", "off"]


def _run_on_last_core(command: list[str]) -> str:
    last_core = this_machine().cores[-1]
    pinned = ["taskset", "-c", str(last_core[0]), *command]
    return subprocess.run(pinned, capture_output=True, text=True, check=True).stdout


def _pdmesh_rate(model: str, case: Case) -> float:
    options = ["--model", model, "--weight-dtype", WEIGHT_DTYPES[case.quantisation]]
    shape = f"{case.streams},{case.prompt_tokens},{case.steps}"
    output = _run_on_last_core(THIS_CHECKOUT.benchmark("engine.py", *options, shape))
    prefill_rate, decode_rate = json.loads(output)[0]
    return float(prefill_rate if case.times_prefill else decode_rate)


def _llama_rate(peers_dir: Path, model: str, case: Case, flash_attention: str) -> float:
    command = [str(peers_dir / "llama/llama-batched-bench")]
    command += ["-m", gguf(peers_dir, model, case.quantisation), "-fa", flash_attention]
    command += ["-t", "1", "-c", "2048", "--output-format", "jsonl"]
    command += ["-npl", str(case.streams), "-npp", str(case.prompt_tokens), "-ntg", str(case.steps)]
    lines = _run_on_last_core(command).splitlines()
    figures = json.loads(next(line for line in lines if line.startswith("{")))
    return float(figures["speed_pp" if case.times_prefill else "speed_tg"])


def compare(peers_dir: Path, model: str, runs: int) -> Table:
    pdmesh_rates: dict[str, list[float]] = defaultdict(list)
    llama_rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(runs):
        for name, case in CASES.items():
            pdmesh_rates[name].append(_pdmesh_rate(model, case))
            for setting in FLASH_ATTENTION:
                llama_rates[name, setting].append(_llama_rate(peers_dir, model, case, setting))
    rows = []
    for name, ours in pdmesh_rates.items():
        llama_best = max((llama_rates[name, setting] for setting in FLASH_ATTENTION), key=sum)
        rows.append([name, spread(ours), spread(llama_best), ratio(ours, llama_best)])
    return table([f"{Path(model).name}, tokens/s", "pdmesh", "llama.cpp", "ratio"], rows)
