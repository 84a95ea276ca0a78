"""More clients than the limit on open files has room for."""

import contextlib
import http.client
import json
import resource
import signal
import socket
import ssl
from collections import Counter
from urllib.parse import urlsplit

import psutil
import pytest
import trustme

from pdmesh.runtime.descriptors import raise_descriptor_limit
from tests.support.processes import PATIENCE_S, PDMESH, Cluster, eventually

NUM_CLIENTS = 1080
BODY = json.dumps({"prompt": [5, 6], "max_tokens": 1})


def under_ulimit(options):
    return ["sh", "-c", f'ulimit {options} && exec "$@"', "sh", *PDMESH]


@pytest.fixture(scope="module")
def cluster(model):
    raise_descriptor_limit()  # The clients' ends of the connections are in this process.
    with Cluster(model) as mesh:
        mesh.bootstrap_process = mesh.bootstrap(program=under_ulimit("-Sn 1024"))
        mesh.decode = mesh.worker("decode-0", program=under_ulimit("-Sn 1024"))
        yield mesh


def start_gateway(cluster, ulimit, **settings):
    return cluster.gateway(program=under_ulimit(ulimit), local_prefill="fallback", **settings)


def connect(stack, cluster, count):
    port = urlsplit(cluster.url).port
    clients = [http.client.HTTPConnection("127.0.0.1", port, PATIENCE_S) for _ in range(count)]
    for client in clients:
        stack.callback(client.close)
        client.connect()
    return clients


def ask_at_once(cluster):
    """Returns the status and the body of each reply. A reset raises an error."""
    with contextlib.ExitStack() as stack:
        clients = connect(stack, cluster, NUM_CLIENTS)
        for client in clients:
            client.request("POST", "/v1/completions", BODY.encode())
        replies = (client.getresponse() for client in clients)
        return [(reply.status, json.load(reply)) for reply in replies]


def test_every_service_raises_its_soft_limit_and_all_clients_are_served(cluster):
    gateway = start_gateway(cluster, "-Sn 1024", max_queued_requests=NUM_CLIENTS)
    eventually(cluster.is_ready)
    for process in (gateway, cluster.decode, cluster.bootstrap_process):
        assert psutil.Process(process.popen.pid).rlimit(resource.RLIMIT_NOFILE)[0] > NUM_CLIENTS
    with contextlib.ExitStack() as stack:
        clients = connect(stack, cluster, NUM_CLIENTS)
        for client in clients:
            client.request("POST", "/tokenize", b'{"prompt": "a"}')
        assert {client.getresponse().status for client in clients} == {200}


def test_under_a_low_hard_limit_the_excess_gets_429_and_the_log_says_why(cluster):
    gateway = start_gateway(cluster, "-n 1024")
    eventually(cluster.is_ready)
    replies = ask_at_once(cluster)
    statuses = Counter(status for status, _ in replies)
    assert statuses.keys() == {200, 429}
    refusals = [body["error"] for status, body in replies if status == 429]
    assert any(
        "too many open connections" in error["message"] and error.get("type") == "rate_limit_error"
        for error in refusals
    )
    eventually(lambda: cluster.request([5, 6], 1).status_code == 200)
    gateway.send(signal.SIGINT)
    gateway.wait()
    assert 0 < gateway.output.count("raise `ulimit -Hn`") < 20
    assert "Traceback" not in gateway.output


def test_a_full_gateway_reaches_a_new_worker_and_answers_probes(cluster):
    cluster.decode.send(signal.SIGSTOP)  # The gateway can't keep a connection to it for now.
    start_gateway(cluster, "-n 256", client_timeout_s=600)
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.thaw)
        first, *_, last = connect(stack, cluster, 200)
        with last.sock.makefile("rb") as reply:  # It has sent nothing.
            assert reply.readline().startswith(b"HTTP/1.1 429")
        cluster.thaw()
        eventually(cluster.is_ready)
        connect(stack, cluster, 8)  # These take any place that has come free meanwhile.
        large = cluster.post(prompt="a" * (4 << 20))
        assert (large.status_code, large.headers["retry-after"]) == (429, "1")
        assert cluster.get("/health").status_code == 200
        first.request("POST", "/v1/completions", BODY.encode())
        assert first.getresponse().status == 200


def test_clients_of_the_grpc_port_leave_room_for_those_of_http(cluster):
    gateway = start_gateway(cluster, "-n 256")
    address = "127.0.0.1", int(gateway.expect(r"gRPC on \S+:(\d+)")[1])
    eventually(cluster.is_ready)
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(address, 20)) for _ in range(300)
        ]
        greeted = [connection for connection in connections if connection.recv(1)]
        assert len(greeted) == 256 // 8
        assert cluster.request([5, 6], 1).status_code == 200


def test_the_excess_gets_429_over_tls_behind_clients_that_never_shake_hands(cluster, tmp_path):
    authority = trustme.CA()
    pem = tmp_path / "gateway.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    start_gateway(cluster, "-n 256", tls_cert=pem, tls_key=pem, client_timeout_s=600)
    address = "127.0.0.1", urlsplit(cluster.url).port
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(socket.create_connection(address))
        client = http.client.HTTPSConnection(*address, timeout=PATIENCE_S, context=context)
        stack.callback(client.close)
        client.request("POST", "/v1/completions", BODY.encode())
        assert client.getresponse().status == 429
