"""Starts meshes whose model steps cost nothing. The gateway has the first core to itself."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psutil
from servers import THIS_CHECKOUT, Checkout, free_port, pinned_to, started

from pdmesh.client.gateway import GatewayClient
from pdmesh.config.settings import DEFAULT_MODEL
from pdmesh.runtime.cores import this_machine

MAX_STREAMS = 1000
MAX_STREAM_TOKENS = 4000
READY_TIMEOUT_S = 120
MODEL_FLAGS = ["--model", DEFAULT_MODEL, "--json-model-override-args", '{"num_hidden_layers": 1}']


@dataclass(frozen=True)
class Mesh:
    port: int
    """The gateway's HTTP port."""
    processes: dict[str, psutil.Process]
    """Each process, by its role."""
    client_cpus: tuple[int, ...]
    """Clients run here, beside the workers."""


@contextmanager
def _started_by_role(port: int, commands: dict[str, list[str]]) -> Iterator[Mesh]:
    cores = this_machine().cores
    processes = {}
    with ExitStack() as stack:
        for role, command in commands.items():
            with pinned_to(cores[0][:1] if role == "gateway" else cores[-1]):
                processes[role] = stack.enter_context(started(command))
        yield Mesh(port, processes, client_cpus=cores[-1])


@contextmanager
def free_mesh(
    *, has_prefill: bool, step_s: float = 0, checkout: Checkout = THIS_CHECKOUT
) -> Iterator[Mesh]:
    """Runs the checkout's real services. Its decode steps are paced at one every `step_s`."""
    port = free_port()
    bootstrap_port = free_port()
    common = ["--bootstrap", f"127.0.0.1:{bootstrap_port}", "--log-level", "error", *MODEL_FLAGS]
    bootstrap = checkout.pdmesh("bootstrap", "--port", str(bootstrap_port), "--log-level", "error")
    gateway = checkout.pdmesh("gateway", *common, "--port", str(port), "--expect-decode", "1")
    decode = checkout.benchmark("free_worker.py", "decode", str(step_s), *common)
    commands = {"bootstrap": bootstrap, "gateway": gateway, "decode": decode}
    if has_prefill:
        gateway += ["--expect-prefill", "1", "--local-prefill", "never"]
        commands["prefill"] = checkout.benchmark("free_worker.py", "prefill", "0", *common)
    else:
        gateway += ["--expect-prefill", "0", "--local-prefill", "fallback"]
        decode += ["--max-running-requests", str(MAX_STREAMS)]
        decode += ["--max-total-tokens", str(MAX_STREAMS * MAX_STREAM_TOKENS)]
    with _started_by_role(port, commands) as mesh:
        asyncio.run(wait_until_ready(port))
        yield mesh


async def wait_until_ready(port: int) -> None:
    async with GatewayClient(f"127.0.0.1:{port}") as gateway, asyncio.timeout(READY_TIMEOUT_S):
        while await gateway.why_not_ready():
            await asyncio.sleep(0.2)


@contextmanager
def bare_mesh(*, has_prefill: bool) -> Iterator[Mesh]:
    """Runs bare_calls.py in each role, so the same calls are made with no pdmesh code."""
    roles = ["gateway", "decode", "prefill"] if has_prefill else ["gateway", "decode"]
    ports = [free_port() for _ in roles]
    commands = {}
    for index, role in enumerate(roles):
        own_and_next_port = map(str, ports[index : index + 2])
        commands[role] = THIS_CHECKOUT.benchmark("bare_calls.py", role, *own_and_next_port)
    with _started_by_role(ports[0], commands) as mesh:
        for role, process in mesh.processes.items():
            _wait_until_listening(role, process)
        yield mesh


def _wait_until_listening(role: str, process: psutil.Process) -> None:
    while not any(each.status == psutil.CONN_LISTEN for each in process.net_connections()):
        if process.status() == psutil.STATUS_ZOMBIE:
            sys.exit(f"bare_calls.py didn't start as the {role}")
        time.sleep(0.1)
