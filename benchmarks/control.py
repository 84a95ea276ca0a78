"""Measures what the mesh itself costs for each request and token, with a model that is free."""

import argparse
import itertools
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import orjson
from free_mesh import MAX_STREAM_TOKENS, MAX_STREAMS, Mesh, bare_mesh, free_mesh
from results import Cell, Table
from servers import cpu_seconds, pinned_to
from tables import publish, spread, table

ROLES = ["gateway", "decode", "prefill"]
TOPOLOGIES = {"aggregated": False, "with a handoff": True}
"""Whether each topology has a prefill worker."""
PROMPT_TOKENS = 16
STREAMING_STEP_S = 0.025
SWEEP_INTERVAL_S = 0.25
SWEEPS_PER_RUN = 16
WARM_UP_SWEEPS = 8
RECEIVE_BYTES = 1 << 18
LAST_HTTP_CHUNK = b"0\r\n\r\n"


@dataclass(frozen=True)
class RequestCost:
    median_ttft_ms: float
    cpu_ms: dict[str, float]
    """The mean CPU time for a request, by role."""


@dataclass(frozen=True)
class StreamingRate:
    tokens_per_s: float
    gateway_cpu_percent: float


def connect(mesh: Mesh) -> socket.socket:
    """Requests go over a bare socket, since a full HTTP client would cost more than the gateway."""
    return socket.create_connection(("127.0.0.1", mesh.port))


def send_request(connection: socket.socket, prompt_id: int, max_tokens: int) -> None:
    """Prompts with different ids differ in their first token, so the prefix cache can't help."""
    prompt = [100 + prompt_id, *range(200, 200 + PROMPT_TOKENS - 1)]
    options = {"stream": True, "ignore_eos": True, "temperature": 0}
    body = orjson.dumps({"prompt": prompt, "max_tokens": max_tokens, **options})
    head = b"POST /v1/completions HTTP/1.1\r\nHost: mesh\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % len(body) + body)


def receive(connection: socket.socket) -> bytes:
    data = connection.recv(RECEIVE_BYTES)
    if not data or b'{"error"' in data:
        sys.exit(f"a request failed: {data.decode()}")
    return data


def _sweep(connections: list[socket.socket]) -> int:
    """Reads every stream once, and returns the number of tokens.

    Reading only a few times a second leaves most of the clients' core to the worker.
    """
    time.sleep(SWEEP_INTERVAL_S)
    data = b"".join(map(receive, connections))
    if b"[DONE]" in data:
        sys.exit("a stream ended before the last run did; use fewer --runs or a longer --step-s")
    return data.count(b"data: {")


def streaming_rates(mesh: Mesh, runs: int) -> list[StreamingRate]:
    gateway = [mesh.processes["gateway"]]
    rates = []
    with pinned_to(mesh.client_cpus), ExitStack() as stack:
        connections = [stack.enter_context(connect(mesh)) for _ in range(MAX_STREAMS)]
        for prompt_id, connection in enumerate(connections):
            send_request(connection, prompt_id, MAX_STREAM_TOKENS)
        for _ in range(WARM_UP_SWEEPS):
            _sweep(connections)
        for _ in range(runs):
            cpu_before_s = cpu_seconds(gateway)
            started_at = time.monotonic()
            num_tokens = sum(_sweep(connections) for _ in range(SWEEPS_PER_RUN))
            elapsed_s = time.monotonic() - started_at
            cpu_s = cpu_seconds(gateway) - cpu_before_s
            rates.append(StreamingRate(num_tokens / elapsed_s, 100 * cpu_s / elapsed_s))
    return rates


def request_cost(mesh: Mesh, requests: int, prompt_ids: Iterator[int]) -> RequestCost:
    """Sends requests for two tokens, one at a time."""
    ttfts_s = []
    with pinned_to(mesh.client_cpus), connect(mesh) as connection:
        before_s = {role: cpu_seconds([process]) for role, process in mesh.processes.items()}
        for _ in range(requests):
            sent_at = time.perf_counter()
            send_request(connection, next(prompt_ids), max_tokens=2)
            data = receive(connection)  # The headers are sent with the first token.
            ttfts_s.append(time.perf_counter() - sent_at)
            while not data.endswith(LAST_HTTP_CHUNK):
                data += receive(connection)
        after_s = {role: cpu_seconds([process]) for role, process in mesh.processes.items()}
    cpu_ms = {role: 1e3 * (after_s[role] - before_s[role]) / requests for role in after_s}
    return RequestCost(1e3 * statistics.median(ttfts_s), cpu_ms)


def _cost_cells(mesh: Mesh, runs: int, requests: int) -> list[Cell]:
    prompt_ids = itertools.count()
    request_cost(mesh, requests, prompt_ids)  # This run only warms the mesh up.
    costs = [request_cost(mesh, requests, prompt_ids) for _ in range(runs)]
    cells: list[Cell] = [spread([cost.median_ttft_ms for cost in costs])]
    for role in ROLES:
        cells.append(spread([cost.cpu_ms.get(role, 0) for cost in costs]))
    return cells


def streaming_table(runs: int, step_s: float) -> Table:
    with free_mesh(has_prefill=False, step_s=step_s) as mesh:
        rates = streaming_rates(mesh, runs)
    rows = [
        ["Tokens/s through the gateway, an event each", spread([r.tokens_per_s for r in rates])],
        ["GatewayClient CPU, % of its core", spread([r.gateway_cpu_percent for r in rates])],
    ]
    return table([f"{MAX_STREAMS:,} streams", ""], rows)


def request_table(runs: int, requests: int) -> Table:
    rows = []
    for name, has_prefill in TOPOLOGIES.items():
        with free_mesh(has_prefill=has_prefill) as mesh:
            rows.append([name, *_cost_cells(mesh, runs, requests)])
        with bare_mesh(has_prefill=has_prefill) as mesh:
            rows.append([f"{name}, bare calls", *_cost_cells(mesh, runs, requests)])
    return table(["One request, ms", "TTFT", *(f"{role} CPU" for role in ROLES)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--requests", type=int, default=500, help="single requests in a run")
    parser.add_argument(
        "--step-s", type=float, default=STREAMING_STEP_S, help="the streams' decode step"
    )
    args = parser.parse_args()
    streaming = streaming_table(args.runs, args.step_s)
    publish("control", streaming, request_table(args.runs, args.requests), runs=args.runs)


if __name__ == "__main__":
    main()
