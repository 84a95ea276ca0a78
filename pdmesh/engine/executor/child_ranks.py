"""Ranks in child processes.

A child is reached through a socket pair that no other process has, so calls to it are pickled.
"""

import asyncio
import contextlib
import faulthandler
import itertools
import logging
import os
import pickle
import signal
import socket
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from pdmesh.errors import ExitError, RestartError
from pdmesh.rpc.ranks import Arguments, Dispatcher, Rank, RankCall, Target_co
from pdmesh.telemetry.logs import configure_logs

LENGTH_PREFIX = struct.Struct("<Q")


def _frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH_PREFIX.pack(len(data)) + data


class ChildRank(Rank[Target_co]):
    """An object in a process that dies with this one."""

    def __init__(self, name: str, log_level: str, log_format: str = "text") -> None:
        self._name = name
        self._log_settings = log_level, log_format
        self._call_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    async def start(
        self, factory: Callable[[*Arguments], Target_co], *arguments: *Arguments
    ) -> None:
        """Starts the process, which makes its object by calling `factory`. Call `run` next."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, self._name, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._reader, self._writer = await asyncio.open_connection(sock=ours)
        self._writer.write(_frame(self._log_settings))
        self._writer.write(_frame((factory, arguments)))

    def submit(self, call: RankCall) -> asyncio.Future[Any]:
        call_id = next(self._call_ids)
        future: asyncio.Future[Any] = asyncio.Future()
        self._pending[call_id] = future
        if not self._writer.is_closing():
            self._writer.write(_frame((call_id, call)))
        return future

    async def run(self) -> NoReturn:
        """Delivers results for as long as the process lives. Cancelling this ends the process."""
        try:
            while True:
                await self._deliver_result()
        except (asyncio.IncompleteReadError, ConnectionError):
            raise RestartError(f"{self._name} died, so the whole worker stops") from None
        finally:
            self._writer.close()
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    self._process.kill()
            await self._process.wait()

    async def _deliver_result(self) -> None:
        (length,) = LENGTH_PREFIX.unpack(await self._reader.readexactly(LENGTH_PREFIX.size))
        call_id, result, error = pickle.loads(await self._reader.readexactly(length))
        future = self._pending.pop(call_id)
        if future.cancelled():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)


def _serve(name: str, parent: socket.socket) -> NoReturn:
    """The child process's main function."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)  # The parent decides when to stop.
    faulthandler.enable()
    incoming = parent.makefile("rb")
    send_lock = threading.Lock()

    def receive() -> Any:
        (length,) = LENGTH_PREFIX.unpack(incoming.read(LENGTH_PREFIX.size))
        return pickle.loads(incoming.read(length))

    def reply(call_id: int, done: Future[Any]) -> None:
        error = done.exception()
        with send_lock, contextlib.suppress(OSError):
            parent.sendall(_frame((call_id, None if error else done.result(), error)))

    try:
        configure_logs(name, *receive())
        factory, arguments = receive()
        dispatcher = Dispatcher(factory(*arguments))
        while True:
            call_id, call = receive()
            dispatcher.submit(call).add_done_callback(partial(reply, call_id))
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
