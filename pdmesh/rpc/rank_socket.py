"""Carries typed calls to a rank in another process of the same worker.

The calls are pickled, so only that worker's own processes may be able to reach the socket.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
import struct
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any, BinaryIO, NoReturn

from pdmesh.errors import RestartError
from pdmesh.rpc.ranks import Dispatcher, Rank, RankCall, Target_co
from pdmesh.runtime.watchdog import watch_process
from pdmesh.tasks import together

LENGTH_PREFIX = struct.Struct("<Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH_PREFIX.pack(len(data)) + data


def read_frame(incoming: BinaryIO) -> Any:
    """Blocks for the next message. Raises ConnectionError once the other end has gone."""
    try:
        (length,) = LENGTH_PREFIX.unpack(incoming.read(LENGTH_PREFIX.size))
    except struct.error:
        raise ConnectionResetError from None
    data = incoming.read(length)
    if len(data) < length:
        raise ConnectionResetError
    return pickle.loads(data)


async def next_frame(reader: asyncio.StreamReader, sender: str) -> Any:
    """Waits for the next message. Raises RestartError once `sender` has gone."""
    try:
        (length,) = LENGTH_PREFIX.unpack(await reader.readexactly(LENGTH_PREFIX.size))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        raise RestartError(f"{sender} died, so the whole worker stops") from None


class SocketRank(Rank[Target_co]):
    """The worker's end. Set `reader`, `writer` and `processes`, and keep `run` running."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    processes: dict[int, str]
    """The names of the processes without which the rank can't step, by their ids."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._call_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    def submit(self, call: RankCall) -> asyncio.Future[Any]:
        call_id = next(self._call_ids)
        future: asyncio.Future[Any] = asyncio.Future()
        self._pending[call_id] = future
        if not self.writer.is_closing():
            self.writer.write(frame((call_id, call)))
        return future

    async def run(self) -> NoReturn:
        """Delivers results. Raises RestartError when the rank dies or freezes."""
        watchers = [watch_process(name, pid) for pid, name in self.processes.items()]
        await together(self._deliver_results(), *watchers)
        raise AssertionError("results are delivered until the rank fails")

    async def _deliver_results(self) -> NoReturn:
        while True:
            call_id, result, error = await next_frame(self.reader, self.name)
            future = self._pending.pop(call_id)
            if future.cancelled():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)


def serve_calls(target: object, worker: socket.socket, incoming: BinaryIO) -> NoReturn:
    """The rank's end: it runs calls on `target`, and raises ConnectionError if the worker goes."""
    dispatcher = Dispatcher(target)
    send_lock = threading.Lock()

    def reply(call_id: int, done: Future[Any]) -> None:
        error = done.exception()
        with send_lock, contextlib.suppress(OSError):
            worker.sendall(frame((call_id, None if error else done.result(), error)))

    while True:
        call_id, call = read_frame(incoming)
        dispatcher.submit(call).add_done_callback(partial(reply, call_id))
