"""A service's end of its grammar helpers: it starts them, and keeps the costly ones out of the way.

A helper has *credit*: CPU time that it may use at once, and that each mask tops up. An ordinary
grammar never runs out. A helper that does is costly. It then runs only on an idle CPU, and is
paused in the middle of a job until it has one of a few turns, which also bounds their memory.
"""

import asyncio
import contextlib
import logging
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import psutil

from pdmesh.errors import GRAMMAR_FIELD, Code, RequestError, invalid
from pdmesh.priority import MAX_NICENESS, run_only_when_idle
from pdmesh.sampling.grammar_messages import (
    LENGTH_BYTES,
    MAX_GROWTH_BYTES,
    MAX_MASK_CPU_S,
    MAX_STACK_BYTES,
    Compile,
    Death,
    Forget,
    Job,
    Reply,
)

log = logging.getLogger(__name__)

MAX_CREDIT_S = 0.03
CREDIT_PER_MASK_S = 0.004
CHECK_INTERVAL_S = 0.01
MAX_STARTING = 8
"""This many helpers may be compiling on their first credit."""
NUM_COSTLY_TURNS = 2
MAX_PAUSED = 32


class HelperLostError(Exception):
    """The helper was killed, or its fork server was. Its grammar is not to blame."""


class ForkServer:
    """Its process starts with the first grammar, and ends when this one does."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._arguments = [str(folder), str(vocab_size)]
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self.starting = asyncio.Semaphore(MAX_STARTING)
        self._turns = asyncio.Semaphore(NUM_COSTLY_TURNS)
        self._num_paused = 0

    def fork(self) -> socket.socket:
        """Returns the socket of a new helper."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._send(theirs)
            except ConnectionError:  # The fork server has died.
                self.close()
                self._send(theirs)
        return ours

    def _send(self, helpers_end: socket.socket) -> None:
        self._running = self._running or self._start()
        socket.send_fds(self._running[1], [b"\0"], [helpers_end.fileno()])

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        module = "pdmesh.sampling.grammar_helper"
        with theirs:
            # Unlike the event loop's own call, Popen uses vfork, which runs no gRPC fork handler.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        return process, ours

    def close(self) -> None:
        """Ends the fork server and its helpers, and blocks until it has ended."""
        if self._running:
            process, ours = self._running
            self._running = None
            ours.close()
            process.wait()

    @contextlib.asynccontextmanager
    async def costly_turn(self, helper: psutil.Process) -> AsyncIterator[None]:
        if self._num_paused >= MAX_PAUSED:
            raise RequestError(Code.OVERLOADED, "too many costly schemas are waiting for the CPU")
        self._num_paused += 1
        try:
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.suspend()
            await self._turns.acquire()
        finally:
            self._num_paused -= 1
        try:
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.resume()
            yield
        finally:
            self._turns.release()


class HelperProcess:
    """`compile` comes first, and `close` last."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._process: psutil.Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._max_cpu_s = MAX_MASK_CPU_S
        self._cpu_s = 0.0
        self._credit_s = MAX_CREDIT_S
        self._next_length = 0
        """The length of the next message, once that has begun to arrive."""
        self.num_bytes = 0

    @property
    def has_credit(self) -> bool:
        return self._credit_s > 0

    async def compile(self, message: Compile, is_background: bool) -> None:
        """Raises RequestError if the grammar is refused."""
        self._max_cpu_s = message.max_cpu_s
        async with self._server.starting:
            self._reader, self._writer = await asyncio.open_connection(sock=self._server.fork())
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process = psutil.Process(await self._read())
                if is_background:
                    self._process.nice(MAX_NICENESS)
            self.send([message])
            await self._wait_on_credit()
        if error := (await self.reply()).error:
            raise invalid(GRAMMAR_FIELD, error)
        self._max_cpu_s = MAX_MASK_CPU_S

    def send(self, messages: Iterable[Compile | Job | Forget]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(map(pickle.dumps, messages)))

    async def reply(self) -> Reply:
        """Returns the next reply. If this raises RequestError or HelperLostError, none follows."""
        await self._wait_on_credit()
        turn: contextlib.AbstractAsyncContextManager[None] = contextlib.nullcontext()
        if self._process and not self._next_length:
            self._spend(MAX_CREDIT_S)
            turn = self._server.costly_turn(self._process)
        async with turn:
            reply: Reply = await self._read()
        self._spend(reply.cpu_s - self._cpu_s - reply.num_computed * CREDIT_PER_MASK_S)
        self._cpu_s = reply.cpu_s
        self.num_bytes = reply.num_bytes
        return reply

    def close(self) -> None:
        """Kills the helper. A call of `reply` that is waiting then finds it lost."""
        self.num_bytes = 0
        if self._writer:
            self._writer.transport.abort()
        if self._process:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()

    async def _wait_on_credit(self) -> None:
        """Returns when a message begins to arrive, or when the job has used up the credit."""
        while self._process:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_INTERVAL_S):
                    await self._read_length()
                return
            with contextlib.suppress(psutil.NoSuchProcess):
                times = self._process.cpu_times()
                if times.user + times.system - self._cpu_s > self._credit_s:
                    return

    async def _read_length(self) -> None:
        self._next_length = self._next_length or int.from_bytes(await self._take(LENGTH_BYTES))

    async def _read(self) -> Any:
        await self._read_length()
        data = await self._take(self._next_length)
        self._next_length = 0
        message = pickle.loads(data)
        if isinstance(message, Death):
            raise self._cause_of(message)
        return message

    async def _take(self, num_bytes: int) -> bytes:
        try:
            return await self._reader.readexactly(num_bytes)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise HelperLostError from None

    def _spend(self, cpu_s: float) -> None:
        had_credit = self.has_credit
        self._credit_s = min(max(self._credit_s - cpu_s, 0), MAX_CREDIT_S)
        if had_credit and not self.has_credit and self._process:
            run_only_when_idle(self._process.pid)

    def _cause_of(self, death: Death) -> Exception:
        if death.exit_code in (-signal.SIGKILL, -signal.SIGTERM):
            return HelperLostError()
        reasons = {
            -signal.SIGPROF: f"it needs more than {self._max_cpu_s:g} s of CPU time",
            -signal.SIGABRT: f"it needs more than {MAX_GROWTH_BYTES >> 20} MiB of memory",
            -signal.SIGSEGV: f"it nests too deeply for a stack of {MAX_STACK_BYTES >> 20} MiB",
        }
        reason = reasons.get(death.exit_code, f"llguidance ended with code {death.exit_code}")
        log.warning("a grammar was refused: %s", reason)
        return invalid(GRAMMAR_FIELD, reason)
