"""pdmesh's engine and llama.cpp's, without servers, taking turns on one core."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from peers import gguf
from tables import ratio, spread, table

from pdmesh.launch.cores import this_machine

PROMPT, ONE, EIGHT = (1, 512, 1), (1, 128, 64), (8, 128, 32)
"""Streams, and each one's prompt tokens and steps."""
ROWS = {
    "prompt of 512 tokens": ("F16", PROMPT),
    "decode, 1 stream": ("F16", ONE),
    "decode, 8 streams": ("F16", EIGHT),
    "decode, 1 stream, 8-bit weights": ("Q8_0", ONE),
}
WEIGHT_DTYPES = {"F16": "auto", "Q8_0": "int8"}
FLASH_ATTENTION = ["on", "off"]

Case = tuple[int, int, int]


def _output(*command: str) -> str:
    pinned = ["taskset", "-c", str(this_machine().cores[-1][0]), *command]
    return subprocess.run(pinned, capture_output=True, text=True, check=True).stdout


def _pdmesh(model: str, kind: str, case: Case) -> float:
    program = [sys.executable, str(Path(__file__).with_name("engine.py"))]
    options = ["--model", model, "--weight-dtype", WEIGHT_DTYPES[kind], ",".join(map(str, case))]
    return float(json.loads(_output(*program, *options))[0][case != PROMPT])


def _llama(folder: Path, model: str, kind: str, case: Case, flash: str) -> float:
    program = [str(folder / "llama/llama-batched-bench"), "-m", gguf(folder, model, kind)]
    options = "-t 1 -c 2048 -npl {} -npp {} -ntg {} --output-format jsonl".format(*case)
    lines = _output(*program, *options.split(), "-fa", flash).splitlines()
    figures = json.loads(next(line for line in lines if line.startswith("{")))
    return float(figures["speed_pp" if case == PROMPT else "speed_tg"])


def compare(folder: Path, model: str, runs: int) -> str:
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(runs):
        for name, (kind, case) in ROWS.items():
            rates[name, ""].append(_pdmesh(model, kind, case))
            for flash in FLASH_ATTENTION:
                rates[name, flash].append(_llama(folder, model, kind, case, flash))
    rows = []
    for name in ROWS:
        ours = rates[name, ""]
        theirs = max((rates[name, flash] for flash in FLASH_ATTENTION), key=sum)
        rows.append([name, spread(ours), spread(theirs), ratio(ours, theirs)])
    return table([f"{Path(model).name}, tokens/s", "pdmesh", "llama.cpp", "ratio"], rows)
