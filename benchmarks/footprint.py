"""Start-up time, memory and idle CPU of a whole mesh, on each transport."""

import argparse
import asyncio
import time

import psutil
from servers import cpu_seconds, pdmesh_up, running

from pdmesh.bench.load import Load
from pdmesh.client.gateway import Gateway
from pdmesh.config.settings import DEFAULT_MODEL

IDLE_S = 30


async def chat(url: str) -> float:
    async with Gateway(url) as gateway:
        load = Load(gateway, await gateway.model_name(), 32000, seed=0)
        return (await load.chat())["output_tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("transports", nargs="*", default=["nixl", "mooncake_tcp", "grpc"])
    args = parser.parse_args()
    print("| Transport | ready after, s | chat, tokens/s | resident, GB | idle, % of a core |")
    print("|---|---|---|---|---|")
    for transport in args.transports:
        with running(pdmesh_up(args.model, "--transport", transport), "/ready") as server:
            rate = asyncio.run(chat(server.url))
            up = psutil.Process(server.pid)
            processes = [up, *up.children(recursive=True)]
            resident = sum(process.memory_info().rss for process in processes)
            before = cpu_seconds(processes)
            time.sleep(IDLE_S)
            idle = (cpu_seconds(processes) - before) / IDLE_S
        figures = (
            f"{server.ready_after_s:.1f} | {rate:.0f} | {resident / 1e9:.2f} | {idle * 100:.1f}"
        )
        print(f"| `{transport}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
