"""Each rank's peak memory while it loads a random MoE checkpoint. It needs transformers."""

import re
import sys
import tempfile
from pathlib import Path

import psutil
import torch
import transformers
from servers import running

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL

SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
SIZES |= {"num_hidden_layers": 16, "num_experts": 32, "moe_intermediate_size": 512}
SHAPES = {
    "TP 1": [],
    "TP 4": ["tp_size=4"],
    "TEP 4": ["tp_size=4", "ep_size=4"],
    "DEP 4": ["tp_size=4", "ep_size=4", "dp_size=4", "enable_dp_attention=true"],
}


def save(folder: Path, **sizes: int) -> int:
    config = transformers.Qwen3MoeConfig(vocab_size=49152, **SIZES | sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    (folder / "tokenizer.json").write_bytes(
        (locate(DEFAULT_MODEL, weights=False) / "tokenizer.json").read_bytes()
    )
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def largest_rank(folder: Path, settings: list[str]) -> list[float]:
    """Its resident bytes once ready, and at their peak."""
    up = [sys.executable, "-m", "pdmesh", "up", f"--model={folder}", "--prefill=0"]
    with running([*up, *(f"--set=decode.{setting}" for setting in settings)], "/ready") as server:
        processes = psutil.Process(server.pid).children(recursive=True)
        texts = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    return [
        max(1024 * int(count) for count in re.findall(rf"{name}:\s+(\d+)", "".join(texts)))
        for name in ("VmRSS", "VmHWM")
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        save(
            empty := Path(root, "empty"),
            hidden_size=32,
            num_hidden_layers=1,
            moe_intermediate_size=4,
        )
        print(f"A checkpoint of {save(model := Path(root, 'model')) / 1e9:.2f} GB")
        print("| Shape | largest rank once ready, GB | at its peak |\n|---|---|---|")
        baseline = largest_rank(empty, [])[0]
        for name, settings in SHAPES.items():
            ready, peak = ((count - baseline) / 1e9 for count in largest_rank(model, settings))
            print(f"| {name} | {ready:.2f} | {peak:.2f} |", flush=True)
