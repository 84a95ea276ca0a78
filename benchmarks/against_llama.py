"""pdmesh beside llama-server, taking turns on the same cores. See docs/performance.md."""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict

from servers import pdmesh_up, running

from pdmesh.bench.load import Load
from pdmesh.client.gateway import Gateway, GatewayError
from pdmesh.config.settings import DEFAULT_MODEL
from pdmesh.launch.cores import this_machine

VOCAB_SIZE = 32000
ATTEMPTS = 10
COLUMNS = ["chat, tokens/s", "longest gap, ms", "long prompt's first token, s"]
LLAMA_SETTINGS = ["", "-b 256 -ub 256", "-b 16 -ub 16"]


async def measure(url: str, seed: int) -> list[float]:
    async with Gateway(url) as gateway:
        load = Load(gateway, await gateway.model_name(), VOCAB_SIZE, seed)
        await load.request(16, 4)
        chat, stalls = await load.chat(), await load.interference()
    return [
        chat["output_tokens_per_s"],
        stalls["longest_gap_ms"],
        stalls["long_prompt_first_token_s"],
    ]


def spread(values: tuple[float, ...]) -> str:
    digits = 0 if statistics.median(values) >= 20 else 1
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True, help="path of the program")
    parser.add_argument("--gguf", required=True, help="the same model, converted to F16")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    threads = str(this_machine().num_threads)
    # Prompts never repeat, so saving them to its prompt cache would only slow llama-server.
    llama = [args.llama_server, "-m", args.gguf, "-t", threads, "-np", "8", "-c", "16384"]
    llama += ["--cache-ram", "0"]
    servers = {"pdmesh, 1 prefill + 1 decode": (pdmesh_up(args.model), "/ready")}
    for options in LLAMA_SETTINGS:
        name = f"llama-server `{options}`" if options else "llama-server"
        servers[name] = ([*llama, *options.split()], "/health")

    results: dict[str, list[list[float]]] = defaultdict(list)
    for run in range(args.runs):
        for name, (command, ready_path) in servers.items():
            for seed in range(run, ATTEMPTS * args.runs, args.runs):
                try:
                    with running(command, ready_path) as server:
                        results[name].append(asyncio.run(measure(server.url, seed)))
                    break
                except GatewayError as error:
                    if not name.startswith("llama"):
                        raise
                    # llama-server fails a request whose answer isn't valid UTF-8.
                    print(f"{name} failed ({error}); trying other prompts", file=sys.stderr)
            else:
                sys.exit(f"{name} failed {ATTEMPTS} times")
            print(f"run {run + 1}, {name}: {results[name][-1]}", file=sys.stderr)
    print("| Server | " + " | ".join(COLUMNS) + " |\n|---|---|---|---|")
    for name, runs in results.items():
        print(f"| {name} | " + " | ".join(map(spread, zip(*runs, strict=True))) + " |")


if __name__ == "__main__":
    main()
