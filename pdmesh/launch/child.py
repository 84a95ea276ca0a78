"""Starts, awaits and stops one service process under a supervisor."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO

from pdmesh.config.settings import Settings, WorkerSettings
from pdmesh.config.sources import secret_variables, to_flags
from pdmesh.launch import interpreter
from pdmesh.runtime.process import SUPERVISOR_FD
from pdmesh.runtime.signals import sigint_blocked

MODULES = {
    "bootstrap": "pdmesh.services.bootstrap",
    "prefill": "pdmesh.services.prefill",
    "decode": "pdmesh.services.decode",
    "gateway": "pdmesh.gateway",
}
STOP_TIMEOUT_S = 4.0


def command(python: str, role: str, flags: list[str]) -> list[str]:
    # -P keeps a folder named pdmesh in the working directory from shadowing the package.
    return [python, "-P", "-m", MODULES[role], *flags]


class Child:
    _detach_options: Mapping[str, Any] = MappingProxyType({"process_group": 0})
    """Each child has its own process group, so that Ctrl-C reaches only `up`, which stops them in
    order. In sessions of their own, they would get equal CPU shares whatever their niceness."""

    def __init__(
        self, role: str, settings: Settings, environment: Mapping[str, str], log_file: Path | None
    ) -> None:
        self.role = role
        """A worker announces each change of its role, and this follows."""
        self.settings = settings
        self.environment = environment
        self.inherited_descriptors: list[int] = []
        self.log_file = log_file
        self.name = str(settings.worker_id) if isinstance(settings, WorkerSettings) else role
        self._process: asyncio.subprocess.Process | None = None
        self._addresses: asyncio.Future[dict[str, str] | None] | None = None
        self._listening: asyncio.Task[None] | None = None

    def open_log(self) -> contextlib.AbstractContextManager[BinaryIO | None]:
        if self.log_file is None:
            return contextlib.nullcontext()
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        return self.log_file.open("ab")

    def _profiler_command(self) -> list[str]:
        """Returns the `nsys` command to run the worker under. The worker says when to record."""
        settings = self.settings
        if not isinstance(settings, WorkerSettings):
            return []
        if not (settings.is_profiled and settings.profiler == "nsys"):
            return []
        folder = Path(settings.profile_dir)
        folder.mkdir(parents=True, exist_ok=True)
        capture = ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
        return ["nsys", "profile", *capture, f"--output={folder / self.name}"]

    async def start(self) -> None:
        # numpy's BLAS would start a thread for every core, and is never used.
        environ = {"OPENBLAS_NUM_THREADS": "1", **os.environ, **self.environment}
        python = interpreter.find(self.settings, environ)
        ours, theirs = socket.socketpair()
        environ |= {SUPERVISOR_FD: str(theirs.fileno()), **secret_variables(self.settings)}
        profiler = self._profiler_command()
        # A service unblocks SIGINT on its first line, and a profiler never would.
        signals = contextlib.nullcontext() if profiler else sigint_blocked()
        with theirs, self.open_log() as log_file, signals:
            self._process = await asyncio.create_subprocess_exec(
                *profiler,
                *command(python, self.role, to_flags(self.settings)),
                env=environ,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[theirs.fileno(), *self.inherited_descriptors],
                **self._detach_options,
            )
        self._addresses = asyncio.Future()
        self._listening = asyncio.create_task(self._listen(ours, self._addresses))

    async def _listen(
        self, connection: socket.socket, addresses: asyncio.Future[dict[str, str] | None]
    ) -> None:
        """Reads what the process announces. The process exits if this socket closes."""
        reader, writer = await asyncio.open_connection(sock=connection)
        with contextlib.closing(writer):
            async for line in reader:
                announced = json.loads(line)
                self.role = announced.get("role", self.role)
                if not addresses.done():
                    addresses.set_result(announced)
        if not addresses.done():
            addresses.set_result(None)

    async def addresses(self) -> dict[str, str] | None:
        """Returns the addresses that the process announces, or None if it exits first."""
        return await self._addresses if self._addresses else None

    async def wait(self) -> int:
        code = await self._process.wait() if self._process else 0
        if self._listening:
            self._listening.cancel()
        return code

    async def stop(self, drain_s: float = 0.0) -> None:
        """With `drain_s`, the process first has that long to finish its requests."""
        if self._process is None:
            return
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGTERM if drain_s else signal.SIGINT)
            try:
                await asyncio.wait_for(self._process.wait(), drain_s + STOP_TIMEOUT_S)
            except TimeoutError:
                self._process.kill()
        await self.wait()
