"""What the mesh itself costs, with a model that costs nothing. The gateway has one core alone."""

import argparse
import asyncio
import itertools
import os
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import orjson
import psutil
from servers import cpu_seconds, free_port, started
from tables import publish, spread, table

from pdmesh.client.gateway import Gateway
from pdmesh.config.settings import DEFAULT_MODEL
from pdmesh.launch.cores import this_machine

STREAMS, ANSWER_TOKENS = 1000, 4000
SWEEP_S, SWEEPS, WARM_SWEEPS = 0.25, 16, 8
ROLES = ["gateway", "decode", "prefill"]
REQUESTS, PROMPT_TOKENS = 500, 16
MODEL = ["--model", DEFAULT_MODEL, "--json-model-override-args", '{"num_hidden_layers": 1}']


def ask(line: socket.socket, seed: int, max_tokens: int) -> None:
    """A full HTTP client would cost more than the gateway does."""
    prompt = [100 + seed, *range(200, 199 + PROMPT_TOKENS)]
    options = {"stream": True, "ignore_eos": True, "temperature": 0}
    body = orjson.dumps({"prompt": prompt, "max_tokens": max_tokens, **options})
    head = b"POST /v1/completions HTTP/1.1\r\nHost: mesh\r\nContent-Length: %d\r\n\r\n"
    line.sendall(head % len(body) + body)


def read(line: socket.socket) -> bytes:
    data = line.recv(1 << 18)
    if not data or b'{"error"' in data:
        sys.exit(f"a request failed: {data.decode()}")
    return data


@contextmanager
def on_last_core() -> Iterator[None]:
    """This process, and those that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, this_machine().cores[-1])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def mesh(step_s: float, has_prefill: bool) -> Iterator[tuple[int, dict[str, psutil.Process]]]:
    cores, port, meeting = this_machine().cores, free_port(), free_port()
    joined = ["--bootstrap", f"127.0.0.1:{meeting}", "--log-level", "error", *MODEL]
    sizes = f"--max-running-requests {STREAMS} --max-total-tokens {STREAMS * ANSWER_TOKENS}"
    free = [sys.executable, str(Path(__file__).with_name("free_worker.py"))]
    gateway = f"--port {port} --expect-decode 1 --expect-prefill {has_prefill:d} --local-prefill"
    gateway += " never" if has_prefill else " fallback"
    command = [sys.executable, "-m", "pdmesh"]
    commands = {
        "bootstrap": [*command, "bootstrap", "--port", str(meeting), "--log-level", "error"],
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

    with on_last_core(), ExitStack() as stack:
        processes = {name: stack.enter_context(started(own)) for name, own in commands.items()}
        asyncio.run(ready())
        yield port, processes


@contextmanager
def bare_calls(has_prefill: bool) -> Iterator[tuple[int, dict[str, psutil.Process]]]:
    cores, roles = this_machine().cores, ROLES[: 2 + has_prefill]
    ports, processes = [free_port() for _ in roles], {}
    program = [sys.executable, str(Path(__file__).with_name("bare_calls.py"))]
    with on_last_core(), ExitStack() as stack:
        for index, role in enumerate(roles):
            pinned = [] if index else ["taskset", "-c", str(cores[0][0])]
            command = [*pinned, *program, role, *map(str, ports[index : index + 2])]
            processes[role] = process = stack.enter_context(started(command))
            while not any(own.status == psutil.CONN_LISTEN for own in process.net_connections()):
                if process.status() == psutil.STATUS_ZOMBIE:
                    sys.exit(f"{' '.join(command)} didn't start")
                time.sleep(0.1)
        yield ports[0], processes


def relay(port: int, gateway: psutil.Process, runs: int) -> list[list[str]]:
    """The clients read a few times a second, which leaves most of their core to the worker."""
    lines = [socket.create_connection(("127.0.0.1", port)) for _ in range(STREAMS)]
    for seed, line in enumerate(lines):
        ask(line, seed, ANSWER_TOKENS)

    def sweep() -> int:
        time.sleep(SWEEP_S)
        data = b"".join(map(read, lines))
        if b"[DONE]" in data:
            sys.exit("a stream ended before the last run did")
        return data.count(b"data: {")

    for _ in range(WARM_SWEEPS):
        sweep()
    rates, shares = [], []
    for _ in range(runs):
        used_s, begun = cpu_seconds([gateway]), time.monotonic()
        events = sum(sweep() for _ in range(SWEEPS))
        took_s = time.monotonic() - begun
        rates.append(events / took_s)
        shares.append(100 * (cpu_seconds([gateway]) - used_s) / took_s)
    return [
        [f"Tokens/s relayed over {STREAMS:,} streams, an event each", spread(rates)],
        ["The gateway's use of its core meanwhile, %", spread(shares)],
    ]


def request_cost(port: int, processes: dict[str, psutil.Process], runs: int) -> list[str]:
    line, seeds = socket.create_connection(("127.0.0.1", port)), itertools.count()
    results = []
    for _ in range(runs + 1):
        before = {name: cpu_seconds([process]) for name, process in processes.items()}
        times = []
        for _ in range(REQUESTS):
            begun = time.perf_counter()
            ask(line, next(seeds), 2)
            data = read(line)
            times.append(time.perf_counter() - begun)  # The headers wait for the first token.
            while not data.endswith(b"0\r\n\r\n"):
                data += read(line)
        used = {name: cpu_seconds([p]) - before[name] for name, p in processes.items()}
        results.append([statistics.median(times), *(used.get(r, 0) / REQUESTS for r in ROLES)])
    return [spread([1e3 * s for s in own]) for own in zip(*results[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--step-s", type=float, default=0.025, help="of the relayed streams")
    args = parser.parse_args()
    with mesh(args.step_s, has_prefill=False) as (port, processes):
        relayed = relay(port, processes["gateway"], args.runs)
    rows = []
    for name, has_prefill in (("aggregated", False), ("with a handoff", True)):
        with mesh(0, has_prefill) as (port, processes):
            rows.append([name, *request_cost(port, processes, args.runs)])
        with bare_calls(has_prefill) as (port, processes):
            rows.append(["its calls alone", *request_cost(port, processes, args.runs)])
    header = ["One request, ms", "until its first token", "gateway's CPU", "decode's", "prefill's"]
    publish("control", f"{table(['Relay', ''], relayed)}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
