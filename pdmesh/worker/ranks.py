"""Calls on a worker's ranks, which live in this process or in child processes.

A child's line is a socket pair that no other process has, so calls on it are pickled.
"""

import asyncio
import contextlib
import faulthandler
import itertools
import logging
import os
import pickle
import pkgutil
import signal
import socket
import struct
import sys
import threading
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, Protocol

from pdmesh.errors import ExitError, RestartError
from pdmesh.telemetry.logs import configure_logs

HEADER = struct.Struct("<Q")
# Steps run on one thread. So does packing, and thus an abandoned pack can't overwrite a later
# one in the same staging. Every other call has a thread of its own, since a read can hang.
IN_ORDER = {"step", "mover.prepare"}
MAX_THREADS = 4096


class Rank(Protocol):
    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        """Starts the method at once. Cancelling the future doesn't stop it."""


class _Dispatcher:
    def __init__(self, target: object) -> None:
        self._target = target
        self._threads = defaultdict(
            partial(ThreadPoolExecutor, MAX_THREADS, "rank"),
            {method: ThreadPoolExecutor(1, method) for method in IN_ORDER},
        )

    def submit(self, method: str, arguments: Iterable[object]) -> Future[Any]:
        threads = self._threads[method if method in IN_ORDER else ""]
        return threads.submit(attrgetter(method)(self._target), *arguments)


class LocalRank(_Dispatcher):
    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self.submit(method, arguments))


def _frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return HEADER.pack(len(data)) + data


class ChildRank:
    """An object of the class `factory`, "module:Class", in a process that dies with this one."""

    def __init__(self, name: str, log_format: str = "text") -> None:
        self._log_format = log_format
        self.name = name
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    async def start(self, log_level: str, factory: str, *arguments: object) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, self.name, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        self._writer.write(_frame((log_level, self._log_format, factory, arguments)))

    def call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        number = next(self._numbers)
        future = self._pending[number] = asyncio.Future()
        if not self._writer.is_closing():
            self._writer.write(_frame((number, method, arguments)))
        return future

    async def run(self) -> NoReturn:
        """Delivers results for as long as the process lives. Cancelling this ends the process."""
        try:
            while True:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                number, result, error = pickle.loads(await self._reader.readexactly(size))
                if not (future := self._pending.pop(number)).cancelled():
                    future.set_exception(error) if error else future.set_result(result)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise RestartError(f"{self.name} died, so the whole worker stops") from None
        finally:
            self._writer.close()
            if self.process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    self.process.kill()
            await self.process.wait()


async def results(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Waits for all the calls to end, and only then raises the first one's error."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def _serve(name: str, line: socket.socket) -> NoReturn:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)  # The parent decides when to stop.
    faulthandler.enable()
    incoming, sending = line.makefile("rb"), threading.Lock()

    def receive() -> Any:
        header = incoming.read(HEADER.size)
        return pickle.loads(incoming.read(HEADER.unpack(header)[0]))

    def reply(number: int, done: Future[Any]) -> None:
        error = done.exception()
        with sending, contextlib.suppress(OSError):
            line.sendall(_frame((number, None if error else done.result(), error)))

    try:
        log_level, log_format, factory, arguments = receive()
        configure_logs(name, log_level, log_format)
        dispatcher = _Dispatcher(pkgutil.resolve_name(factory)(*arguments))
        while True:
            number, method, arguments = receive()
            dispatcher.submit(method, arguments).add_done_callback(partial(reply, number))
    except (struct.error, ConnectionError):
        os._exit(0)  # The parent has gone.
    except ExitError as error:
        logging.getLogger("pdmesh").error("%s", error)
        os._exit(error.exit_code)
    except Exception:
        logging.getLogger("pdmesh").exception("stopped by an error")
        os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
