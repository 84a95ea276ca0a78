"""What large bodies and large replies cost, and that small requests never wait for them."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import psutil
import pytest
import requests
from pdmesh.gateway.limits import MAX_BODY_BYTES, MAX_BUFFERED_BYTES

from pdmesh import client as sdk
from tests.support import costly_bodies as bodies
from tests.support.costly_bodies import CHAT, COMPLETIONS
from tests.support.costs import MAX_KEPT_BYTES, MAX_REFUSAL_CPU_S, MB
from tests.support.gateway_costs import background_processes, gateway_cpu_s, gateway_process
from tests.support.processes import PATIENCE_S, eventually, freeze


@pytest.fixture(scope="module", autouse=True)
def memory_comes_back(mesh):
    """The workers' caches fill with the prompts that they serve, so only the gateway counts."""
    gateway = gateway_process(mesh)
    bytes_before = gateway.memory_info().rss
    yield
    eventually(lambda: not background_processes(mesh), "the background process to end")
    assert gateway.memory_info().rss - bytes_before <= MAX_KEPT_BYTES


@pytest.fixture
def client(mesh):
    with sdk.Client(mesh.get("/mesh").json()["grpc"], timeout_s=PATIENCE_S) as client:
        yield client


def send(mesh, path, data):
    return requests.post(mesh.url + path, data=data, timeout=PATIENCE_S)


@pytest.mark.parametrize("num_digits", [2_600_000, 500_000])
def test_a_text_far_beyond_the_context_is_refused_for_the_cost_of_one(mesh, client, num_digits):
    body = bodies.prompt_of_digits(num_digits)
    with mesh.meter.measuring() as over_http:
        response = mesh.post(**body)
    with mesh.meter.measuring() as over_grpc, pytest.raises(sdk.InvalidRequestError) as raised:
        client.generate(body["prompt"])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
    assert raised.value.field == "prompt"
    for cost in (over_http, over_grpc):
        assert cost.cpu_s < MAX_REFUSAL_CPU_S
        assert cost.peak_bytes < 200 * MB


def test_small_chats_are_served_while_24_large_texts_wait(mesh):
    data = json.dumps(bodies.large_text())
    send(mesh, COMPLETIONS, data)
    (process,) = eventually(lambda: background_processes(mesh))
    assert process.nice() == 19
    with ThreadPoolExecutor(24) as pool, gateway_cpu_s(mesh) as spent:
        freeze(process.pid)  # Large work stands still, however fast this machine is.
        try:
            large = [pool.submit(send, mesh, COMPLETIONS, data) for _ in range(24)]
            eventually(lambda: mesh.metric("pdmesh_answers_active") == 24)
            for content in ("hi", "hi " * 1000):
                assert mesh.post(CHAT, **bodies.small_chat(content)).status_code == 200
            assert not any(each.done() for each in large)
        finally:
            process.resume()
        assert {each.result().status_code for each in large} == {400}
    assert spent.cpu_s < 1


def test_a_streamed_chat_does_not_keep_its_large_tool(mesh):
    data = json.dumps(bodies.chat_with_a_large_tool(max_tokens=60_000))
    gateway = gateway_process(mesh)
    bytes_before = gateway.memory_info().rss
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            response = requests.post(mesh.url + CHAT, data=data, stream=True, timeout=PATIENCE_S)
            assert stack.enter_context(response).status_code == 200
        assert mesh.metric("pdmesh_answers_active") == 4
        assert gateway.memory_info().rss - bytes_before < MAX_KEPT_BYTES
    mesh.await_idle()


def begin_upload(mesh, num_bytes, first_part):
    connection = socket.create_connection(("127.0.0.1", urlsplit(mesh.url).port), PATIENCE_S)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {num_bytes}\r\n\r\n"
    connection.sendall(head.encode() + first_part)
    return connection


@pytest.mark.parametrize("num_bytes", [3000, 300_000])
def test_stalled_uploads_leave_room_for_a_smaller_body_in_two_segments(mesh, num_bytes):
    body = json.dumps(bodies.small_chat()).encode().ljust(num_bytes)
    almost_all = b" " * (MAX_BODY_BYTES - 1)
    with contextlib.ExitStack() as stack, mesh.meter.measuring() as cost:
        for _ in range(32):
            stalled = stack.enter_context(begin_upload(mesh, MAX_BODY_BYTES, almost_all))
        assert stalled.recv(12) == b"HTTP/1.1 429"
        connection = stack.enter_context(begin_upload(mesh, num_bytes, body[:1500]))
        mesh.get("/health")  # The gateway has now read the first segment.
        connection.sendall(body[1500:])
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert cost.peak_bytes < MAX_BUFFERED_BYTES + MAX_KEPT_BYTES


def test_grpc_calls_whose_messages_never_come_are_bounded_and_block_nobody(mesh, client):
    has_ended = threading.Event()
    with grpc.insecure_channel(mesh.get("/mesh").json()["grpc"]) as channel:
        start = channel.stream_stream("/pdmesh.v1.Inference/Generate")
        calls = [start(iter(has_ended.wait, True)) for _ in range(32)]
        try:
            refused = eventually(lambda: [call for call in calls if call.done()], timeout_s=30)
            assert refused[0].code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            assert client.generate("hi", max_tokens=2).finish_reason
        finally:
            has_ended.set()
        assert grpc.StatusCode.INVALID_ARGUMENT in {call.code() for call in calls}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_reply_with_many_logprobs_is_written_outside_the_gateways_process(mesh, is_streamed):
    body = bodies.echoed_prompt(num_tokens=1000, n=5) | {"stream": is_streamed}
    with gateway_cpu_s(mesh) as spent:
        text = mesh.post(**body).text
    chunks = text.split("data: ")[1:-1] if is_streamed else [text]
    choices = [choice for chunk in chunks for choice in json.loads(chunk)["choices"]]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [1001] * 5
    assert spent.cpu_s < 5 * spent.background_cpu_s


@pytest.mark.parametrize(
    ("path", "body_of"),
    [
        ("/tokenize", lambda size: {"prompt": "The quick brown fox jumps. " * 3500 * size}),
        ("/tokenize", lambda size: {"messages": [{"role": "user", "content": "a"}] * 2300 * size}),
        ("/detokenize", lambda size: {"tokens": [500] * 25_000 * size}),
        (CHAT, lambda size: bodies.chat_with_a_large_tool(160_000 * size, max_tokens=1)),
    ],
    ids=["text", "messages", "tokens", "tool"],
)
def test_ten_times_the_size_costs_at_most_about_ten_times_as_much(mesh, path, body_of):
    small, large = json.dumps(body_of(1)), json.dumps(body_of(10))
    send(mesh, path, small)
    with gateway_cpu_s(mesh) as ten_small:
        assert {send(mesh, path, small).status_code for _ in range(10)} == {200}
    with gateway_cpu_s(mesh) as one_large:
        assert send(mesh, path, large).status_code == 200
    assert one_large.total_cpu_s < 2 * ten_small.total_cpu_s + 0.1


def test_losing_the_background_process_fails_only_the_request_that_it_was_working_on(mesh):
    data = json.dumps({"prompt": "a " * 50_000})
    send(mesh, "/tokenize", data)
    (process,) = eventually(lambda: background_processes(mesh))
    freeze(process.pid)
    with ThreadPoolExecutor(1) as pool:
        lost = pool.submit(send, mesh, "/tokenize", data)
        eventually(lambda: mesh.metric("pdmesh_answers_active") == 1)
        process.kill()
    assert lost.result().status_code == 500
    assert send(mesh, "/tokenize", data).json()["count"] == 50_001
    assert not psutil.pid_exists(process.pid)
