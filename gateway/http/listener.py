"""Accepts HTTP connections, and keeps them from taking all of the process's file descriptors."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from pdmesh.runtime.descriptors import DescriptorShares

log = logging.getLogger(__name__)

RETRY_S = 0.1

Handler = Callable[[socket.socket], Coroutine[Any, Any, None]]


async def accept_connections(listener: socket.socket, serve: Handler, refuse: Handler) -> NoReturn:
    """`refuse` gets the connections that there is no room for, and returns once it has closed one.

    While it has its share of them, further clients wait in the listener's backlog. The event
    loop's own server would accept them until no descriptor was left, and then reset them.
    """
    loop = asyncio.get_running_loop()
    shares = DescriptorShares.of_this_process()
    refusals = asyncio.Semaphore(shares.refusals)
    tasks: set[asyncio.Task[None]] = set()
    listener.setblocking(False)
    while True:
        await refusals.acquire()
        connection = await _accept(loop, listener)
        # A new descriptor has the lowest free number, so all those below it are in use.
        if connection.fileno() < shares.first_reserved:
            refusals.release()
            task = asyncio.create_task(serve(connection))
        else:
            log.warning(
                "refusing connections: this process may open only %d files; raise `ulimit -Hn`",
                shares.limit,
            )
            task = asyncio.create_task(refuse(connection))
            task.add_done_callback(lambda _: refusals.release())
        tasks.add(task)
        task.add_done_callback(tasks.discard)


async def _accept(loop: asyncio.AbstractEventLoop, listener: socket.socket) -> socket.socket:
    while True:
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError as error:
            log.warning("can't accept a connection: %s", error.strerror)
            await asyncio.sleep(RETRY_S)
        else:
            return connection
