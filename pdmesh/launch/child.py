"""One service process under `pdmesh up`."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO

from pdmesh.config.settings import Settings, WorkerSettings
from pdmesh.config.sources import secret_variables, to_flags
from pdmesh.launch.process import SUPERVISOR_FD

MODULES = {
    "bootstrap": "pdmesh.services.bootstrap",
    "prefill": "pdmesh.services.prefill",
    "decode": "pdmesh.services.decode",
    "gateway": "pdmesh.gateway",
}
STOP_TIMEOUT_S = 4.0


def command(role: str, flags: list[str]) -> list[str]:
    # -P keeps a folder named pdmesh in the working directory from shadowing the package.
    return [sys.executable, "-P", "-m", MODULES[role], *flags]


class Child:
    _apart: Mapping[str, Any] = MappingProxyType({"process_group": 0})
    """Ctrl-C reaches only `up`, which stops them in order. In sessions of their own, Linux would
    give each an equal share of the CPU, whatever its niceness."""

    def __init__(
        self, role: str, settings: Settings, environment: Mapping[str, str], log_file: Path | None
    ) -> None:
        self.role = role
        self.settings = settings
        self.environment = environment
        self.descriptors: list[int] = []
        """Those that it inherits."""
        self._log_file = log_file
        self.name = str(settings.worker_id) if isinstance(settings, WorkerSettings) else role
        self._process: asyncio.subprocess.Process | None = None
        self._line: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def open_log(self) -> contextlib.AbstractContextManager[BinaryIO | None]:
        if self._log_file is None:
            return contextlib.nullcontext()
        self._log_file.parent.mkdir(parents=True, exist_ok=True)
        return self._log_file.open("ab")

    def _profiler(self) -> list[str]:
        """The worker itself says when to record."""
        own = self.settings
        if not (isinstance(own, WorkerSettings) and own.profile_steps and own.profiler == "nsys"):
            return []
        Path(own.profile_dir).mkdir(parents=True, exist_ok=True)
        capture = ["--capture-range=cudaProfilerApi", "--capture-range-end=stop"]
        return ["nsys", "profile", *capture, f"--output={Path(own.profile_dir, self.name)}"]

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        # numpy's BLAS would start a thread for every core, and is never used.
        environ = {"OPENBLAS_NUM_THREADS": "1", **os.environ, SUPERVISOR_FD: str(theirs.fileno())}
        environ |= {**self.environment, **secret_variables(self.settings)}
        with theirs, self.open_log() as log_file:
            self._process = await asyncio.create_subprocess_exec(
                *self._profiler(),
                *command(self.role, to_flags(self.settings)),
                env=environ,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[theirs.fileno(), *self.descriptors],
                **self._apart,
            )
        self._line = await asyncio.open_connection(sock=ours)

    async def addresses(self) -> dict[str, str] | None:
        """What it announces once it listens; None if it exits first."""
        line = await self._line[0].readline() if self._line else b""
        return dict(json.loads(line)) if line else None

    async def wait(self) -> int:
        code = await self._process.wait() if self._process else 0
        if self._line:
            self._line[1].close()
        return code

    async def stop(self, drain_s: float = 0.0) -> None:
        """With `drain_s`, it first has that long to finish its requests."""
        if self._process is None:
            return
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGTERM if drain_s else signal.SIGINT)
            try:
                await asyncio.wait_for(self._process.wait(), drain_s + STOP_TIMEOUT_S)
            except TimeoutError:
                self._process.kill()
        await self.wait()
