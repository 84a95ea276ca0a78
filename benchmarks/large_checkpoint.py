"""Times the two parts of a worker's start that grow with a checkpoint's number of experts."""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file
from tables import number, publish, spread, table

from pdmesh.checkpoint.fingerprint import fingerprint
from pdmesh.config.settings import DecodeSettings
from pdmesh.engine.build import choose_kernels
from pdmesh.layers.checkpoint_tensors import CheckpointTensors
from pdmesh.layers.moe import Moe
from pdmesh.layers.parallel import Parallel
from pdmesh.layers.specs import MoeSpec
from pdmesh.layers.weight_loader import WeightLoader

# The experts have the shapes of Qwen3.5-397B's, in FP8.
HIDDEN_SIZE = 4096
UNITS = 1024
BLOCK = 128
SHAPES = {"gate": (UNITS, HIDDEN_SIZE), "up": (UNITS, HIDDEN_SIZE), "down": (HIDDEN_SIZE, UNITS)}
FINGERPRINTED_LAYERS = 4
EXPERTS_PER_LAYER = 512
LOADED_EXPERTS = 64
ROUND_TRIP_S = 0.0005


def save_sparse_checkpoint(folder: Path) -> int:
    """Writes only the header, so that the tensors take no disk. Returns their number."""
    header = {}
    end = 0
    for kind, dtype, divisor in [("weight_scale_inv", "F32", BLOCK), ("weight", "F8_E4M3", 1)]:
        for layer, expert, name in product(
            range(FINGERPRINTED_LAYERS), range(EXPERTS_PER_LAYER), SHAPES
        ):
            rows, columns = (size // divisor for size in SHAPES[name])
            start = end
            end += rows * columns * (4 if dtype == "F32" else 1)
            entry = {"dtype": dtype, "shape": [rows, columns], "data_offsets": [start, end]}
            header[f"layers.{layer}.experts.{expert}.{name}_proj.{kind}"] = entry
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    (folder / "tokenizer.json").touch()
    return len(header)


def fingerprint_s(folder: Path, round_trip_s: float) -> tuple[float, int]:
    """Returns the time and the number of reads, each of which first waits for `round_trip_s`."""
    real_pread = os.pread
    offsets = []

    def pread(descriptor: int, size: int, offset: int) -> bytes:
        offsets.append(offset)
        if round_trip_s:
            time.sleep(round_trip_s)
        return real_pread(descriptor, size, offset)

    with mock.patch("os.pread", pread):
        started = time.perf_counter()
        fingerprint(folder)
        return time.perf_counter() - started, len(offsets)


def save_experts(folder: Path) -> None:
    tensors = {"mlp.gate.weight": torch.randn(LOADED_EXPERTS, HIDDEN_SIZE)}
    for expert, (name, (rows, columns)) in product(range(LOADED_EXPERTS), SHAPES.items()):
        codes = torch.randint(120, (rows, columns), dtype=torch.uint8)
        prefix = f"mlp.experts.{expert}.{name}_proj"
        tensors[f"{prefix}.weight"] = codes.view(torch.float8_e4m3fn)
        tensors[f"{prefix}.weight_scale_inv"] = torch.rand(rows // BLOCK, columns // BLOCK)
    save_file(tensors, folder / "model.safetensors")


def loading_gb_per_s(folder: Path, backend: str) -> float:
    settings = DecodeSettings(attention_backend=backend, num_threads=1)
    kernels, _ = choose_kernels(settings, 0, Counter())
    constants = SimpleNamespace(hidden_size=HIDDEN_SIZE)
    loader = WeightLoader(constants, CheckpointTensors(folder), kernels, Parallel(), 1)
    # A virtual machine's host may take seconds to supply memory that its guest hasn't used lately.
    torch.ones(2 << 30, dtype=torch.uint8)
    started = time.perf_counter()
    Moe(loader, MoeSpec(LOADED_EXPERTS, 8, UNITS), "mlp")
    return kernels.weight_bytes / (time.perf_counter() - started) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = range(parser.parse_args().runs)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        num_tensors = save_sparse_checkpoint(folder)
        _, num_reads = fingerprint_s(folder, 0)
        times = [
            spread([fingerprint_s(folder, round_trip_s)[0] for _ in runs])
            for round_trip_s in (0, ROUND_TRIP_S)
        ]
        save_experts(folder)
        rates = [
            spread([loading_gb_per_s(folder, backend) for _ in runs])
            for backend in ("native", "torch")
        ]
    rows = [
        [f"Fingerprint of {num_tensors:,} tensors: reads", number(num_reads)],
        ["Its time from the page cache, s", times[0]],
        [f"Its time with {ROUND_TRIP_S * 1000:g} ms added to each read, s", times[1]],
        ["Loading experts onto the native kernels, GB/s", rates[0]],
        ["Loading experts onto the torch kernels, GB/s", rates[1]],
    ]
    publish("large-checkpoint", table(["FP8 experts", "measured"], rows), runs=len(runs))


if __name__ == "__main__":
    main()
