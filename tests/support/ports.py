"""Ports for servers that must be told one before they start."""

import contextlib
import itertools
import os
import socket

FIRST, EACH, WORKERS = 22000, 500, 20
"""Below 32768, so the kernel gives none to another listener or connection in the meantime."""
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % WORKERS
_ports = itertools.cycle(range(FIRST + _worker * EACH, FIRST + (_worker + 1) * EACH))


def free_port():
    """Each in turn, from a range that no other pytest worker has."""
    for port in itertools.islice(_ports, EACH):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("every port of this worker's range is in use")
