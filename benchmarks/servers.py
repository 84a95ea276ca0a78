"""Starts a server for the length of a benchmark."""

import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

START_TIMEOUT_S, STOP_TIMEOUT_S = 600, 60
PORTS = iter(range(22000, 32768))
"""Each is given once. The kernel gives none of these to a socket that asks for any port."""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_after_s: float


def pdmesh_up(model: str, *options: str) -> list[str]:
    """Fallback is off, so that every prompt crosses the transport."""
    never = ["--set", "gateway.local_prefill=never"]
    return [sys.executable, "-m", "pdmesh", "up", "--model", model, *never, *options]


def free_port() -> int:
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    sys.exit("no port is left")


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (p.cpu_times() for p in processes))


@contextmanager
def started(command: list[str]) -> Iterator[psutil.Process]:
    """A process that isn't waited for."""
    with subprocess.Popen(command) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@contextmanager
def running(command: list[str], ready_path: str) -> Iterator[Server]:
    port = free_port()
    url, begun = f"http://127.0.0.1:{port}", time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() - begun > START_TIMEOUT_S:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} didn't start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield Server(url, process.pid, time.monotonic() - begun)
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:  # llama-server sometimes hangs as it stops.
                process.kill()
                process.wait()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True
