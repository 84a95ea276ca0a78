"""Measures how near the engine comes to one core's memory bandwidth and peak arithmetic rate."""

import argparse
import ctypes
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from engine import OneProcessEngine
from results import Cell
from safetensors import safe_open
from servers import pinned_to
from tables import publish, spread, table

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL, DecodeSettings
from pdmesh.kv.memory import allocate_bytes
from pdmesh.runtime.cores import this_machine

READ_STREAMS = [1, 2, 4, 8, 12]
PROBE_OPERATIONS = 50 * 10**9
PROMPT_TOKENS = 512
DECODE_PROMPT_TOKENS = 16
DECODE_STEPS = 16
ROWS = [
    "Memory bandwidth, GB/s",
    "Decode of 1 stream, % of the bandwidth",
    "Decode of 4 streams, % of the bandwidth",
    "Peak multiply-adds, GFLOP/s",
    f"Prefill of {PROMPT_TOKENS} tokens, % of the peak",
]


def compile_probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        library = f"{folder}/limits.so"
        options = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *options, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def seconds(probe: Callable[..., int], *arguments: object) -> float:
    started_at = time.perf_counter()
    probe(*arguments)
    return time.perf_counter() - started_at


def operations_per_token(model: str) -> int:
    """Counts a multiplication and an addition for each weight in a dense model's layers."""
    num_weights = 0
    for path in locate(model, weights=True).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if ".layers." in name]  # noqa: SIM118
            num_weights += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    return 2 * num_weights


def read_bytes_per_s(probes: ctypes.CDLL, memory: torch.Tensor) -> float:
    region = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(memory.nbytes)
    fastest_s = min(seconds(probes.read_lines, *region, streams) for streams in READ_STREAMS)
    return memory.nbytes / fastest_s


def operations_per_s(probes: ctypes.CDLL) -> float:
    arguments = ctypes.c_size_t(PROBE_OPERATIONS), ctypes.c_float(0.5)
    return PROBE_OPERATIONS / seconds(probes.multiply_and_add, *arguments)


def decode_steps_per_s(engine: OneProcessEngine, streams: int) -> float:
    _, tokens_per_s = engine.rates(streams, DECODE_PROMPT_TOKENS, DECODE_STEPS)
    return tokens_per_s / streams


def measure(model: str, probes: ctypes.CDLL, runs: int) -> list[Cell]:
    """Returns the model's figure for each of ROWS."""
    engine = OneProcessEngine(DecodeSettings(model=model, prefix_cache=False, num_threads=1))
    weight_bytes = engine.rank.kernels.weight_bytes
    token_operations = operations_per_token(model)
    memory = allocate_bytes(weight_bytes, torch.device("cpu")).fill_(1)

    def run() -> list[float]:
        bandwidth = read_bytes_per_s(probes, memory)
        one_stream = decode_steps_per_s(engine, 1) * weight_bytes
        four_streams = decode_steps_per_s(engine, 4) * weight_bytes
        peak = operations_per_s(probes)
        prefill_tokens_per_s, _ = engine.rates(1, PROMPT_TOKENS, 1)
        return [
            bandwidth / 1e9,
            100 * one_stream / bandwidth,
            100 * four_streams / bandwidth,
            peak / 1e9,
            100 * prefill_tokens_per_s * token_operations / peak,
        ]

    run()  # This run only warms the engine up.
    by_run = [run() for _ in range(runs)]
    return [spread(samples) for samples in zip(*by_run, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    probes = compile_probes()
    last_core = this_machine().cores[-1]
    with pinned_to(last_core[:1]):
        columns = [measure(model, probes, args.runs) for model in args.models]
    header = ["", *(Path(model).name for model in args.models)]
    publish("limits", table(header, zip(ROWS, *columns, strict=True)), runs=args.runs)


if __name__ == "__main__":
    main()
