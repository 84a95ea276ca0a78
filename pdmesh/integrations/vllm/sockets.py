"""The private sockets between a worker and vLLM's other processes.

They have names in Linux's abstract namespace, which follow from vLLM's engine id. What they carry
is pickled, so each end checks that the other belongs to the same user.
"""

import asyncio
import hashlib
import multiprocessing.connection
import os
import socket
import struct
import threading
from collections.abc import Callable

from pdmesh.errors import StartupError
from pdmesh.runtime.signals import die_with_parent

SCHEDULER = "scheduler"
PEER_CREDENTIALS = struct.Struct("3i")
"""The peer's process, user and group."""


def rank_name(rank: int) -> str:
    return f"rank {rank}"


def _address(engine_id: str, name: str) -> str:
    return "\0pdmesh-" + hashlib.sha256(f"{engine_id} {name}".encode()).hexdigest()


def _is_same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size)
    _, user, _ = PEER_CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


def serve_worker(engine_id: str, name: str, serve: Callable[[socket.socket], None]) -> None:
    """Listens at once, and runs `serve` on a thread when the worker connects.

    This process ends with the worker, since vLLM would otherwise outlive one that was killed.
    """
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_address(engine_id, name))
    except OSError:
        raise StartupError(f"another vLLM on this host has the engine_id {engine_id}") from None
    listener.listen()

    def run() -> None:
        die_with_parent()  # A process that is stopped wouldn't see its socket close.
        try:
            serve(_accept(listener))
        except ConnectionError:
            os._exit(1)

    threading.Thread(target=run, name="pdmesh", daemon=True).start()


def _accept(listener: socket.socket) -> socket.socket:
    parent = multiprocessing.parent_process()
    watched: list[socket.socket | int] = [listener, parent.sentinel] if parent else [listener]
    with listener:
        while listener in multiprocessing.connection.wait(watched):
            worker, _ = listener.accept()
            if _is_same_user(worker):
                return worker
            worker.close()
    raise ConnectionResetError


async def connect(engine_id: str, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    peer = socket.socket(socket.AF_UNIX)
    if peer.connect_ex(_address(engine_id, name)) or not _is_same_user(peer):
        peer.close()
        raise StartupError(
            f"vLLM's {name} can't be reached: it must run on this node as this user, with one "
            "API server"
        )
    return await asyncio.open_unix_connection(sock=peer)
