"""Finds ports for servers that must be given one before they start."""

import contextlib
import itertools
import os
import socket

# All these ports are below 32768, where the kernel's ephemeral range starts. So the kernel can't
# give one to another socket before the server binds it.
FIRST_PORT = 22000
PORTS_PER_WORKER = 500
MAX_WORKERS = 20

_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % MAX_WORKERS
_first_port = FIRST_PORT + _worker * PORTS_PER_WORKER
_ports = itertools.cycle(range(_first_port, _first_port + PORTS_PER_WORKER))


def free_port():
    """Returns the next free port, from a range that no other pytest worker uses."""
    for port in itertools.islice(_ports, PORTS_PER_WORKER):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("every port of this worker's range is in use")
