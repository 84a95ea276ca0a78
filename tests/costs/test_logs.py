"""Real processes whose log is blocked, flooded or on a full disk."""

import contextlib
import os
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest
import requests

from tests.support.ports import free_port
from tests.support.processes import PATIENCE_S, PDMESH, Client, Cluster, eventually, has_ended


@pytest.fixture
def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 512)
    os.set_blocking(writing, True)
    with open(reading, "rb"), open(writing, "wb") as log:
        yield log


@contextlib.contextmanager
def started(log, *arguments):
    process = subprocess.Popen([*PDMESH, *map(str, arguments)], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def send_junk(port, count):
    for _ in range(count):
        with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as connection:
            connection.sendall(b"\x16\x03 not HTTP\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 400"


def send_malformed_grpc_header(port, count):
    header = b"\x00\x0cgrpc-timeout\x02zz"
    settings_frame = b"\0\0\0\x04\0\0\0\0\0"
    headers_frame = len(header).to_bytes(3) + b"\x01\x05\0\0\0\x01" + header
    for _ in range(count):
        with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings_frame + headers_frame)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass


def answers(client, path):
    with contextlib.suppress(requests.ConnectionError):
        return client.get(path).status_code == 200


def test_up_serves_restarts_and_stops_while_nobody_reads_its_log(model, reference, full_pipe):
    port = free_port()
    mesh = Client(f"http://127.0.0.1:{port}")
    options = "--prefill=0", "--transport=grpc", "--sample=hi", "--set=gateway.log_level=debug"
    with started(full_pipe, "up", "--model", model, "--port", port, *options) as up:
        eventually(lambda: answers(mesh, "/ready"))
        eventually(lambda: mesh.get("/requests").json()["requests"], "`up` to ask its sample")
        send_junk(port, 1500)
        assert mesh.tokens([5, 6], 4) == reference.greedy([5, 6], 4)

        children = psutil.Process(up.pid).children()
        (gateway,) = (child for child in children if "pdmesh.gateway" in child.cmdline())
        gateway.send_signal(signal.SIGSEGV)  # Printing its stacks must not keep it alive.
        eventually(lambda: has_ended(gateway), "the gateway to die")
        eventually(lambda: answers(mesh, "/ready"), "the gateway to be restarted")

        children = psutil.Process(up.pid).children()
        up.send_signal(signal.SIGINT)
        assert up.wait(PATIENCE_S) == 0
        assert all(map(has_ended, children))


def test_a_command_that_fails_exits_while_nobody_reads_its_log(full_pipe):
    with started(full_pipe, "up", "--transport=pigeon") as up:
        assert up.wait(PATIENCE_S) == 2


def test_a_gateway_serves_and_stops_while_its_logs_disk_is_full(model):
    port = free_port()
    flags = "--model", model, "--port", port, f"--bootstrap=127.0.0.1:{free_port()}"
    with open("/dev/full", "wb") as log, started(log, "gateway", *flags) as gateway:
        eventually(lambda: answers(Client(f"http://127.0.0.1:{port}"), "/health"))
        send_junk(port, 10)
        gateway.send_signal(signal.SIGTERM)
        assert gateway.wait(PATIENCE_S) == 0


def test_junk_from_a_client_is_counted_and_does_not_flood_the_log(model):
    with Cluster(model) as mesh:
        mesh.bootstrap()
        gateway = mesh.gateway()
        send_junk(urlsplit(mesh.url).port, 1000)
        send_malformed_grpc_header(int(gateway.expect(r"gRPC on \S+:(\d+)")[1]), 100)
        gateway.send(signal.SIGINT)
        gateway.wait()
        assert len(gateway.output.splitlines()) < 50
        lines = [line for line in gateway.output.splitlines() if "Invalid HTTP" in line]
    counts = [
        int(line.split("left out ")[1].split()[0]) if "left out" in line else 1 for line in lines
    ]
    assert sum(counts) == 1000
