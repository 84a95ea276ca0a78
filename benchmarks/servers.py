"""Starts a server for the length of a benchmark."""

import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

START_TIMEOUT_S = 120


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    ready_after_s: float


def pdmesh_up(model: str, *options: str) -> list[str]:
    """Fallback is off, so that every prompt crosses the transport."""
    never = ["--set", "gateway.local_prefill=never"]
    return [sys.executable, "-m", "pdmesh", "up", "--model", model, *never, *options]


@contextmanager
def running(command: list[str], ready_path: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() - started > START_TIMEOUT_S:
                    log.seek(0)
                    sys.exit(f"{' '.join(command)} didn't start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield Server(url, process.pid, time.monotonic() - started)
        finally:
            process.terminate()
            process.wait()


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True
