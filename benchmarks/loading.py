"""Measures each rank's memory while it loads a random MoE checkpoint. It needs transformers."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from servers import THIS_CHECKOUT, running
from tables import number, publish, table

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL

SIZES = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 16,
    "num_experts": 32,
    "moe_intermediate_size": 512,
}
ALMOST_EMPTY = SIZES | {"hidden_size": 32, "num_hidden_layers": 1, "moe_intermediate_size": 4}
PARALLELISM = {
    "TP 1": [],
    "TP 4": ["tp_size=4"],
    "TEP 4": ["tp_size=4", "ep_size=4"],
    "DEP 4": ["tp_size=4", "ep_size=4", "dp_size=4", "enable_dp_attention=true"],
}


@dataclass(frozen=True)
class Memory:
    ready_bytes: int
    peak_bytes: int


def save_checkpoint(folder: Path, sizes: dict[str, int]) -> Path:
    config = transformers.Qwen3MoeConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    shutil.copy(locate(DEFAULT_MODEL, weights=False) / "tokenizer.json", folder)
    return folder


def largest_rank(checkpoint: Path, settings: list[str]) -> Memory:
    command = THIS_CHECKOUT.pdmesh("up", f"--model={checkpoint}", "--prefill=0")
    command.append("--set=decode.max_total_tokens=256")  # A pool's first pages are resident too.
    command += [f"--set=decode.{setting}" for setting in settings]
    with running(command, "/ready") as server:
        statuses = [Path(f"/proc/{child.pid}/status").read_text() for child in server.children()]

    def largest_bytes(field: str) -> int:
        kilobytes = re.findall(rf"{field}:\s+(\d+)", "".join(statuses))
        return 1024 * max(map(int, kilobytes))

    return Memory(ready_bytes=largest_bytes("VmRSS"), peak_bytes=largest_bytes("VmHWM"))


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        empty = save_checkpoint(Path(folder, "empty"), ALMOST_EMPTY)
        checkpoint = save_checkpoint(Path(folder, "model"), SIZES)
        checkpoint_bytes = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
        baseline_bytes = largest_rank(empty, []).ready_bytes
        for name, settings in PARALLELISM.items():
            memory = largest_rank(checkpoint, settings)
            ready_gb = (memory.ready_bytes - baseline_bytes) / 1e9
            peak_gb = (memory.peak_bytes - baseline_bytes) / 1e9
            rows.append([name, number(ready_gb, digits=2), number(peak_gb, digits=2)])
    title = f"A checkpoint of {checkpoint_bytes / 1e9:.2f} GB"
    publish("loading", table([title, "once ready, GB", "at the peak, GB"], rows))


if __name__ == "__main__":
    main()
