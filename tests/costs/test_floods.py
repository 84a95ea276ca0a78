"""While one API key floods a gateway, all the requests of another key are served."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import requests
from pdmesh.gateway.limits import MAX_BODY_BYTES

from pdmesh import client as sdk
from tests.support.costly_bodies import COMPLETIONS
from tests.support.processes import PATIENCE_S, Up, eventually

FLOODING_KEY = "flooding-key"
QUIET_KEY = "quiet-key"
ADMIN_KEY = "admin-key"
NUM_PLACES = 4
PADDING = {"user": "a" * 100_000}


@pytest.fixture(scope="module")
def mesh(model):
    env = {"PDMESH_API_KEY": f"{FLOODING_KEY},{QUIET_KEY}", "PDMESH_ADMIN_API_KEY": ADMIN_KEY}
    half = NUM_PLACES // 2
    settings = {"gateway__max_queued_requests": half, "workers__max_running_requests": half}
    with Up(model, env=env, **settings) as mesh:
        yield mesh


def post(mesh, key, **body):
    headers = {"authorization": f"Bearer {key}"}
    body = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True} | body
    return requests.post(mesh.url + COMPLETIONS, json=body, headers=headers, timeout=PATIENCE_S)


def assert_the_quiet_key_is_served(mesh, **fields):
    assert [post(mesh, QUIET_KEY, **fields).status_code for _ in range(3)] == [200] * 3
    with sdk.Client(mesh.expect(r"gRPC +(\S+)\n")[1], api_key=QUIET_KEY) as client:
        assert client.generate([5, 6, 7], max_tokens=4).finish_reason


@pytest.mark.parametrize(
    "fields", [{}, {"n": 128, "max_tokens": 2}, PADDING], ids=["1", "n", "big"]
)
def test_a_flood_of_ten_times_the_capacity_leaves_another_key_served(mesh, fields):
    has_ended = threading.Event()
    statuses = []

    def flood():
        while not has_ended.wait(0.2):
            statuses.append(post(mesh, FLOODING_KEY, **{"max_tokens": 40} | fields).status_code)

    with ThreadPoolExecutor(10 * NUM_PLACES) as pool:
        floods = [pool.submit(flood) for _ in range(10 * NUM_PLACES)]
        try:
            eventually(lambda: 429 in statuses)
            assert_the_quiet_key_is_served(mesh)
        finally:
            has_ended.set()
    for each in floods:
        each.result()
    assert set(statuses) == {200, 429}


def test_stalled_uploads_leave_another_key_room_for_the_largest_body(mesh):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {FLOODING_KEY}\r\n"
    upload = f"{head}Content-Length: {MAX_BODY_BYTES}\r\n\r\n".encode().ljust(MAX_BODY_BYTES)
    large = {"user": "a" * (MAX_BODY_BYTES - 1000)}
    with contextlib.ExitStack() as stack:
        for _ in range(32):
            address = ("127.0.0.1", urlsplit(mesh.url).port)
            stalled = stack.enter_context(socket.create_connection(address, PATIENCE_S))
            stalled.sendall(upload)
        assert stalled.recv(12) == b"HTTP/1.1 429"
        assert_the_quiet_key_is_served(mesh, **large)
