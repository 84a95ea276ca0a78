"""What the mesh itself costs, with a model that costs nothing. The gateway has one core alone."""

import argparse
import asyncio
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import orjson
import psutil
import uvloop
from servers import cpu_seconds, free_port, started
from tables import publish, spread, table

from pdmesh.client.gateway import Gateway
from pdmesh.config.settings import DEFAULT_MODEL
from pdmesh.launch.cores import this_machine

STREAMS, ANSWER_TOKENS, WINDOW_S = 1000, 4000, 5.0
REQUESTS, PROMPT_TOKENS = 500, 16
MODEL = ["--model", DEFAULT_MODEL, "--json-model-override-args", '{"num_hidden_layers": 1}']


class Client(asyncio.Protocol):
    """One connection. A full HTTP client would cost more than the gateway."""

    num_events = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport, self.answering = transport, asyncio.Event()

    def ask(self, seed: int, max_tokens: int) -> asyncio.Future[None]:
        prompt = [100 + seed, *range(200, 199 + PROMPT_TOKENS)]
        options = {"stream": True, "ignore_eos": True, "temperature": 0}
        body = orjson.dumps({"prompt": prompt, "max_tokens": max_tokens, **options})
        head = b"POST /v1/completions HTTP/1.1\r\nHost: mesh\r\nContent-Length: %d\r\n\r\n"
        self.transport.write(head % len(body) + body)
        self.done = asyncio.get_running_loop().create_future()
        return self.done

    def data_received(self, data: bytes) -> None:
        if b'{"error"' in data:
            sys.exit(data.decode())
        Client.num_events += data.count(b"data: {")
        self.answering.set()
        if data.endswith(b"0\r\n\r\n"):
            self.done.set_result(None)


async def connect(port: int) -> Client:
    return (await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port))[1]


@contextmanager
def mesh(step_s: float, has_prefill: bool) -> Iterator[tuple[int, dict[str, psutil.Process]]]:
    cores, port, meeting = this_machine().cores, free_port(), free_port()
    os.sched_setaffinity(0, cores[-1])
    joined = ["--bootstrap", f"127.0.0.1:{meeting}", "--log-level", "warning", *MODEL]
    sizes = f"--max-running-requests {STREAMS} --max-total-tokens {STREAMS * ANSWER_TOKENS}"
    free = [sys.executable, str(Path(__file__).with_name("free_worker.py"))]
    gateway = f"--port {port} --expect-decode 1 --expect-prefill {has_prefill:d} --local-prefill"
    gateway += " never" if has_prefill else " fallback"
    command = [sys.executable, "-m", "pdmesh"]
    commands = {
        "bootstrap": [*command, "bootstrap", "--port", str(meeting), "--log-level", "warning"],
        "gateway": ["taskset", "-c", str(cores[0][0]), *command, "gateway", *joined],
        "decode": [*free, "decode", str(step_s), *joined],
    }
    commands["gateway"] += gateway.split()
    if has_prefill:
        commands["prefill"] = [*free, "prefill", "0", *joined]
    else:
        commands["decode"] += sizes.split()

    async def ready() -> None:
        async with Gateway(f"127.0.0.1:{port}") as client, asyncio.timeout(120):
            while await client.why_not_ready():
                await asyncio.sleep(0.2)

    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, [cpu for core in cores for cpu in core])
        processes = {name: stack.enter_context(started(own)) for name, own in commands.items()}
        asyncio.run(ready())
        yield port, processes


async def relay(port: int, gateway: psutil.Process, runs: int) -> list[list[str]]:
    clients = [await connect(port) for _ in range(STREAMS)]
    answers = [client.ask(seed, ANSWER_TOKENS) for seed, client in enumerate(clients)]
    for client in clients:
        await client.answering.wait()
    rates, shares = [], []
    for _ in range(runs):
        events, used_s, begun = Client.num_events, cpu_seconds([gateway]), time.monotonic()
        await asyncio.sleep(WINDOW_S)
        took_s = time.monotonic() - begun
        rates.append((Client.num_events - events) / took_s)
        shares.append(100 * (cpu_seconds([gateway]) - used_s) / took_s)
    if any(answer.done() for answer in answers):
        sys.exit("a stream ended before the last run did")
    return [
        [f"Tokens/s relayed over {STREAMS:,} streams, an event each", spread(rates)],
        ["The gateway's use of its core meanwhile, %", spread(shares)],
    ]


async def request_cost(port: int, processes: dict[str, psutil.Process], runs: int) -> list[str]:
    client, seeds = await connect(port), iter(range(REQUESTS * (runs + 1)))
    roles = ["gateway", "decode", "prefill"]
    results = []
    for _ in range(runs + 1):
        before = {name: cpu_seconds([process]) for name, process in processes.items()}
        times = []
        for _ in range(REQUESTS):
            begun = time.perf_counter()
            await client.ask(next(seeds), 2)
            times.append(time.perf_counter() - begun)
        used = {name: cpu_seconds([p]) - before[name] for name, p in processes.items()}
        results.append([statistics.median(times), *(used.get(r, 0) / REQUESTS for r in roles)])
    return [spread([1e3 * s for s in own]) for own in zip(*results[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--step-s", type=float, default=0.04, help="of the relayed streams")
    args = parser.parse_args()
    with mesh(args.step_s, has_prefill=False) as (port, processes):
        relayed = uvloop.run(relay(port, processes["gateway"], args.runs))
    rows = []
    for name, has_prefill in (("aggregated", False), ("with a handoff", True)):
        with mesh(0, has_prefill) as (port, processes):
            rows.append([name, *uvloop.run(request_cost(port, processes, args.runs))])
    header = ["One request, ms", "whole, at the client", "gateway's CPU", "decode's", "prefill's"]
    publish("control", f"{table(['Relay', ''], relayed)}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
