"""Starts a server for the length of a benchmark."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

START_TIMEOUT_S = 600
STOP_TIMEOUT_S = 60
LOG_TAIL_CHARS = 2000
PORTS = iter(range(22000, 32768))
"""Each port is handed out once. They lie below the kernel's range of ephemeral ports."""


@dataclass(frozen=True)
class Checkout:
    """A copy of the source, and an interpreter in which that copy is installed."""

    python: str
    root: Path

    def pdmesh(self, *arguments: str) -> list[str]:
        return [self.python, "-m", "pdmesh", *arguments]

    def benchmark(self, script: str, *arguments: str) -> list[str]:
        return [self.python, str(self.root / "benchmarks" / script), *arguments]


THIS_CHECKOUT = Checkout(sys.executable, Path(__file__).resolve().parent.parent)


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_after_s: float

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.pid).children(recursive=True)

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self.pid), *self.children()]


def pdmesh_up(model: str, *options: str, checkout: Checkout = THIS_CHECKOUT) -> list[str]:
    """Unless `options` turn it on, local prefill is off, so every prompt crosses the transport."""
    return checkout.pdmesh("up", "--model", model, "--set", "gateway.local_prefill=never", *options)


def free_port() -> int:
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    sys.exit("no port is left")


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(each.user + each.system for each in times)


def thread_cpu_seconds(processes: Iterable[psutil.Process]) -> dict[int, float]:
    """Returns each thread's CPU time, by its id."""
    seconds = {}
    for process in processes:
        for thread in process.threads():
            seconds[thread.id] = thread.user_time + thread.system_time
    return seconds


@contextmanager
def pinned_to(cpus: tuple[int, ...]) -> Iterator[None]:
    """Pins this process, and so the processes that it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def started(command: list[str]) -> Iterator[psutil.Process]:
    """Starts a process without waiting for it to be ready, and kills it afterwards."""
    with subprocess.Popen(command) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@contextmanager
def running(command: list[str], ready_path: str, shows_output: bool = False) -> Iterator[Server]:
    """Starts a server on a free port, waits until `ready_path` answers, and stops it afterwards."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    started_at = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        output = None if shows_output else log
        process = subprocess.Popen([*command, "--port", str(port)], stdout=output, stderr=output)
        try:
            while not _responds(url + ready_path):
                if process.poll() is not None or time.monotonic() - started_at > START_TIMEOUT_S:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} didn't start:\n{log.read()[-LOG_TAIL_CHARS:]}")
                time.sleep(0.1)
            yield Server(url, process.pid, time.monotonic() - started_at)
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:  # llama-server sometimes hangs as it stops.
        process.kill()
        process.wait()


def _responds(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True
