"""Measures what 8-bit weights cost in perplexity, through a mesh with each kind of weights."""

import argparse
import asyncio
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from servers import pdmesh_up, running
from tables import number, publish, table

from pdmesh.client.gateway import GatewayClient
from pdmesh.config.settings import DEFAULT_MODEL

WINDOW_TOKENS = 512
WINDOW_CHARS = 8 * WINDOW_TOKENS
"""This much text has more than enough tokens to fill a window."""


async def perplexity(url: str, text: str, windows: int) -> float:
    logprobs = []
    async with GatewayClient(url) as gateway:
        for start in range(0, windows * WINDOW_CHARS, WINDOW_CHARS):
            encoded = await gateway.post(
                "/tokenize", {"prompt": text[start : start + WINDOW_CHARS]}
            )
            prompt = encoded["tokens"][:WINDOW_TOKENS]
            body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
            reply = await gateway.post("/v1/completions", body)
            (choice,) = reply["choices"]
            logprobs += choice["logprobs"]["token_logprobs"][1:]  # The first token has none.
    return math.exp(-statistics.mean(logprobs))


def measure(model: str, weight_dtype: str, text: str, windows: int) -> float:
    command = pdmesh_up(model, "--set", f"workers.weight_dtype={weight_dtype}")
    with running(command, "/ready") as server:
        return asyncio.run(perplexity(server.url, text, windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--text", type=Path, help="by default Python's own reference, from pydoc")
    parser.add_argument("--windows", type=int, default=12)
    args = parser.parse_args()
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    rows = []
    for model in args.models:
        as_stored = measure(model, "auto", text, args.windows)
        int8 = measure(model, "int8", text, args.windows)
        increase = number(100 * (int8 / as_stored - 1), digits=2)
        rows.append([Path(model).name, number(as_stored, 3), number(int8, 3), increase])
    publish("perplexity", table(["Perplexity", "as stored", "`int8`", "increase, %"], rows))


if __name__ == "__main__":
    main()
