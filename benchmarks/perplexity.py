"""What 8-bit weights cost: the perplexity of a text, through a mesh with each kind of weights."""

import argparse
import asyncio
import math
import statistics
from pathlib import Path

from servers import pdmesh_up, running
from tables import publish, table

from pdmesh.client.gateway import Gateway
from pdmesh.config.settings import DEFAULT_MODEL

WINDOW_TOKENS, LONGEST_TOKEN = 512, 8


async def perplexity(url: str, text: str, windows: int) -> float:
    logprobs = []
    async with Gateway(url) as gateway:
        size = WINDOW_TOKENS * LONGEST_TOKEN
        for start in range(0, windows * size, size):
            ids = (await gateway.post("/tokenize", {"prompt": text[start : start + size]}))[
                "tokens"
            ]
            body = {"prompt": ids[:WINDOW_TOKENS], "max_tokens": 0, "echo": True, "logprobs": 0}
            reply = await gateway.post("/v1/completions", body)
            logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return math.exp(-statistics.mean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[DEFAULT_MODEL])
    parser.add_argument("--text", type=Path, help="by default Python's own reference, from pydoc")
    parser.add_argument("--windows", type=int, default=12)
    args = parser.parse_args()
    from pydoc_data.topics import topics

    text, rows = args.text.read_text() if args.text else "\n".join(topics.values()), []
    for model in args.models:
        figures = []
        for dtype in ("auto", "int8"):
            command = pdmesh_up(model, "--set", f"workers.weight_dtype={dtype}")
            with running(command, "/ready") as server:
                figures.append(asyncio.run(perplexity(server.url, text, args.windows)))
        change = f"{100 * (figures[1] / figures[0] - 1):+.2f}%"
        rows.append([Path(model).name, *(f"{figure:.3f}" for figure in figures), change])
    publish("perplexity", table(["Perplexity", "as stored", "`int8`", "change"], rows))


if __name__ == "__main__":
    main()
