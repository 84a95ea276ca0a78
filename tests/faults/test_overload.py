"""Overload: too many requests, and clients that are slow or send too much."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import pytest
import requests

from pdmesh import client as sdk
from pdmesh.v1.inference_pb2 import GenerateRequest
from pdmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support import tiny
from tests.support.fault_mesh import FaultyMesh
from tests.support.processes import PATIENCE_S, Client, eventually, streamed_ids

PROMPT = tiny.prompt_of(20)


@pytest.fixture(scope="module")
def running(model, tmp_path_factory):
    with FaultyMesh(model, tmp_path_factory.mktemp("faults"), "grpc") as mesh:
        mesh.bootstrap()
        mesh.gateway(local_prefill="fallback")
        mesh.with_large_queue = Client(mesh.url)
        mesh.gateway(local_prefill="fallback", max_queued_requests=1, client_timeout_s=2)
        mesh.worker(
            "decode-0", max_running_requests=2, max_queued_requests=3, **mesh.worker_options
        )
        eventually(lambda: mesh.is_ready() and mesh.with_large_queue.is_ready())
        yield mesh


@pytest.fixture
def mesh(running):
    yield running
    running.await_idle()
    eventually(lambda: running.metric("pdmesh_answers_active") == 0)


def connect(mesh):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(20)
    connection.connect(("127.0.0.1", urlsplit(mesh.url).port))
    return connection


def is_cut_off(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 16):
            pass
    return True


@pytest.mark.parametrize(("full_queue", "capacity"), [("this gateway", 3), ("the worker", 5)])
def test_a_full_queue_refuses_new_requests_and_the_queued_ones_finish(
    mesh, reference, full_queue, capacity
):
    client = mesh if full_queue == "this gateway" else mesh.with_large_queue
    with contextlib.ExitStack() as stack, mesh.fault("stuck"):
        pool = stack.enter_context(ThreadPoolExecutor(capacity))
        admitted = []
        for count in range(1, capacity + 1):
            admitted.append(pool.submit(client.request, PROMPT, 8, stream=True))
            eventually(lambda count=count: mesh.worker_field("decode", "requests_active") == count)
        refused = client.request(PROMPT, 8)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert "max_queued_requests" in refused.text

        address = client.get("/mesh").json()["grpc"]
        with sdk.Client(address) as grpc_client, pytest.raises(sdk.OverloadedError) as raised:
            grpc_client.generate(PROMPT)
        assert raised.value.retry_after_s == 1
        assert client.is_ready()
    assert [streamed_ids(a.result()) for a in admitted] == [reference.greedy(PROMPT, 8)] * capacity


def test_an_http_client_that_stops_reading_blocks_nobody_and_is_disconnected(mesh, reference):
    # The response is far larger than the sockets between the gateway and the client can buffer.
    request = {"prompt": [PROMPT * 200] * 2, "max_tokens": 90, "logprobs": 20, "echo": True}
    body = json.dumps(request | {"stream": True, "ignore_eos": True}).encode()
    cancelled = mesh.metric("pdmesh_answers_total", outcome="cancelled")
    with connect(mesh) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        connection.settimeout(PATIENCE_S)  # The response starts once a long prompt is computed.
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        eventually(
            lambda: mesh.metric("pdmesh_answers_total", outcome="cancelled") > cancelled,
            timeout_s=30,
        )


def test_a_grpc_client_that_stops_reading_is_disconnected(mesh):
    aborted = mesh.metric("pdmesh_request_errors_total", code="aborted")
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    request = GenerateRequest(token_ids=PROMPT, logprobs=20, ignore_eos=True, max_tokens=2000)
    with grpc.insecure_channel(mesh.get("/mesh").json()["grpc"], small_window) as channel:
        call = InferenceStub(channel).Generate(request)
        next(call)
        eventually(
            lambda: mesh.metric("pdmesh_request_errors_total", code="aborted") > aborted,
            timeout_s=30,
        )


def test_clients_that_never_finish_sending_use_no_capacity_and_are_disconnected(mesh, reference):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
    unfinished = [b"", head, head + b"Content-Length: 9\r\n\r\n{"]
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(mesh)) for _ in range(9)]
        for index, connection in enumerate(connections):
            connection.sendall(unfinished[index % len(unfinished)])
        assert mesh.tokens(PROMPT, 8) == reference.greedy(PROMPT, 8)
        assert all(map(is_cut_off, connections))


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000, b"400"),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n", b"413"),
    ],
    ids=["headers", "body"],
)
def test_oversized_headers_and_bodies_are_refused_before_they_have_arrived(mesh, sent, status):
    with connect(mesh) as connection:
        connection.sendall(sent)
        assert connection.recv(12) == b"HTTP/1.1 " + status


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('{"prompt": "a", "metadata": ' + "[" * 64 + "]" * 64 + "}", "nested more than 64 deep"),
        ('{"prompt": ' + "[" * 100_000, "not JSON"),
        (json.dumps({"prompt": [[]] * 70_000}), "lists and objects"),
        (json.dumps({"prompt": [0] * (1 << 21)}), "values"),
        (json.dumps(dict.fromkeys(range(70_000), 0)), "keys"),
        (json.dumps({"prompt": "a" * 1_000_000}), "1000000 characters can't fit"),
        (json.dumps({"prompt": [5] * 1_000_000}), "1000000 tokens leave no room"),
    ],
    ids=range(7),
)
def test_a_body_over_a_limit_gets_an_error_that_names_the_limit(mesh, body, reason):
    response = requests.post(mesh.url + "/v1/completions", data=body, timeout=30)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]
