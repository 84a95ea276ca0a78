"""Measures what each precision costs in perplexity, through a mesh, beside llama.cpp's types.

It follows llama-perplexity: the text is cut into windows, and each window's second half is scored.
"""

import argparse
import asyncio
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import serving_labels as labels
from precisions import DEFAULT, PRECISIONS, Precision, gguf
from results import Cell
from servers import pdmesh_up, running
from tables import number, publish, table

from pdmesh.client.gateway import GatewayClient
from pdmesh.config.settings import DEFAULT_MODEL

WINDOW_TOKENS = 512
WINDOW_CHARS = 8 * WINDOW_TOKENS
"""This much text has more than enough tokens to fill a window."""
GGUF_TYPES = ["BF16", "Q8_0", "Q4_0"]
"""The first is the checkpoint as it is stored."""


async def perplexity(url: str, text: str, windows: int) -> float:
    logprobs = []
    async with GatewayClient(url) as gateway:
        encoded = await gateway.post("/tokenize", {"prompt": text})
        for start in range(0, windows * WINDOW_TOKENS, WINDOW_TOKENS):
            prompt = encoded["tokens"][start : start + WINDOW_TOKENS]
            body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
            reply = await gateway.post("/v1/completions", body)
            (choice,) = reply["choices"]
            logprobs += choice["logprobs"]["token_logprobs"][WINDOW_TOKENS // 2 + 1 :]
    return math.exp(-statistics.mean(logprobs))


def of_pdmesh(model: str, precision: Precision, text: str, windows: int) -> float:
    with running(pdmesh_up(model, *precision.options), "/ready") as server:
        return asyncio.run(perplexity(server.url, text, windows))


def of_llama(peers_dir: Path, file: str, text: str, windows: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text_file:
        print(text, end="", file=text_file, flush=True)
        command = [str(peers_dir / "llama/llama-perplexity"), "-m", file, "-f", text_file.name]
        command += ["-c", str(WINDOW_TOKENS), "--chunks", str(windows), "--no-escape"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"Final estimate: PPL = (\S+)", log)[0])


def with_increases(perplexities: list[float]) -> list[list[Cell]]:
    """Returns each perplexity, and its increase in per cent over the first."""
    first = perplexities[0]
    return [[number(each, 3), number(100 * (each / first - 1), 2)] for each in perplexities]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--peers", type=Path, help="the folder that `make bench` filled")
    parser.add_argument("--text", type=Path, help="by default Python's own reference, from pydoc")
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    text = text[: args.windows * WINDOW_CHARS]
    weights_alone = Precision("`weight_dtype=int8` alone", (), {"weight_dtype": "int8"})
    precisions = [DEFAULT, weights_alone, *PRECISIONS[1:]]
    gguf_types = GGUF_TYPES if args.peers else []
    header = ["Perplexity"]
    rows: list[list[Cell]] = [[labels.pdmesh(each.name)] for each in precisions]
    rows += [[f"llama.cpp {gguf_type}"] for gguf_type in gguf_types]
    for model in args.models:
        header += [Path(model).name, "increase, %"]
        cells = with_increases([of_pdmesh(model, each, text, args.windows) for each in precisions])
        if files := [gguf(args.peers, model, gguf_type) for gguf_type in gguf_types]:
            cells += with_increases([of_llama(args.peers, f, text, args.windows) for f in files])
        for row, own_cells in zip(rows, cells, strict=True):
            row += own_cells
    publish("perplexity", table(header, rows))


if __name__ == "__main__":
    main()
