"""How near the engine comes to one core's memory and arithmetic limits. They take turns."""

import argparse
import ctypes
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from engine import Engine
from safetensors import safe_open
from tables import publish, spread, table

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL, DecodeSettings
from pdmesh.kv.pool import allocate_bytes
from pdmesh.launch.cores import this_machine

PLACES, OPERATIONS = [2, 4, 8, 12], 50 * 10**9
PROMPT_TOKENS, STEPS = 512, 16
ROWS = [
    "The core reads, GB/s",
    "Decode of 1 stream, % of that",
    "Decode of 4 streams, % of that",
    "The core multiplies and adds, GFLOP/s",
    f"A prompt of {PROMPT_TOKENS} tokens, % of that",
]


def compile_probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        options = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *options, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def seconds(probe: Callable[..., int], *arguments: object) -> float:
    begun = time.perf_counter()
    probe(*arguments)
    return time.perf_counter() - begun


def operations_per_token(model: str) -> int:
    """A multiplication and an addition for each weight of a dense model's layers."""
    total = 0
    for path in locate(model, weights=True).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if ".layers." in name]  # noqa: SIM118
            total += 2 * sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    return total


def column(model: str, probes: ctypes.CDLL, runs: int) -> list[str]:
    engine = Engine(DecodeSettings(model=model, prefix_cache=False, num_threads=1))
    weight_bytes, per_token = engine.shard.kernels.weight_bytes, operations_per_token(model)
    memory = allocate_bytes(weight_bytes, torch.device("cpu")).fill_(1)
    to_read = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(weight_bytes)
    to_compute = ctypes.c_size_t(OPERATIONS), ctypes.c_float(0.5)
    turns = []
    for _ in range(1 + runs):
        read = weight_bytes / min(seconds(probes.read_lines, *to_read, n) for n in PLACES)
        steps = [engine.rates(streams, 16, STEPS)[1] / streams for streams in (1, 4)]
        peak = OPERATIONS / seconds(probes.multiply_and_add, *to_compute)
        prompt = engine.rates(1, PROMPT_TOKENS, 1)[0] * per_token
        decoding = [100 * rate * weight_bytes / read for rate in steps]
        turns.append([read / 1e9, *decoding, peak / 1e9, 100 * prompt / peak])
    return [spread(row) for row in zip(*turns[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    os.sched_setaffinity(0, this_machine().cores[-1][:1])
    probes = compile_probes()
    columns = [column(model, probes, args.runs) for model in args.models]
    header = ["", *(Path(model).name for model in args.models)]
    publish("limits", table(header, list(zip(ROWS, *columns, strict=True))))


if __name__ == "__main__":
    main()
