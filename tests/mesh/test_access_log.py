"""A real gateway logs each request, over HTTP and gRPC, and finds it again by its ids."""

import shlex
import socket
from urllib.parse import urlsplit

import grpc
import pytest
import requests

from pdmesh.v1.inference_pb2 import GenerateRequest, ListModelsRequest, TokenizeRequest
from pdmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support import tiny
from tests.support.processes import PATIENCE_S, events, run_cli

TTFT_PARTS = ("tokenize_s", "queue_s", "prefill_queue_s", "prefill_s", "other_s")


def logged(mesh, request_id):
    line = mesh.expect(rf"gateway: request (id={request_id} .*)\n")[1]
    assert mesh.output.count(f" id={request_id} ") == 1
    return dict(word.split("=", 1) for word in shlex.split(line))


def found(mesh, wanted_id):
    return mesh.get(f"/requests?id={wanted_id}").json()["requests"]


def test_a_line_says_where_the_time_went_and_any_of_its_ids_finds_the_request(mesh):
    body = {"prompt": tiny.prompt_of(300), "max_tokens": 9, "ignore_eos": True, "cache_salt": "log"}
    headers = {"X-Request-Id": "mine"}
    reply = requests.post(
        f"{mesh.url}/v1/completions", json=body, headers=headers, timeout=PATIENCE_S
    )
    line = logged(mesh, "mine")
    expected = {
        "status": "200",
        "outcome": "length",
        "model": "tiny",
        "prompt_tokens": "300",
        "completion_tokens": "9",
        "prefill": "prefill-0",
        "decode": "decode-0",
        "response_id": reply.json()["id"],
        "trace_id": reply.headers["x-trace-id"],
    }
    assert {name: line[name] for name in expected} == expected
    parts_s = sum(float(line[name]) for name in TTFT_PARTS)
    assert parts_s == pytest.approx(float(line["ttft_s"]), abs=1e-3)
    assert 0 < float(line["mean_itl_s"]) <= float(line["max_itl_s"]) < float(line["duration_s"])
    for wanted_id in ("mine", line["response_id"], line["trace_id"]):
        assert [entry["id"] for entry in found(mesh, wanted_id)] == ["mine"]
    assert mesh.get("/requests?id=min").status_code == 404
    shown = run_cli("status", "--url", mesh.url, "--request", "mine").stdout
    assert all(text in shown for text in (line["trace_id"], "prefill_queue", "300 in the prompt"))


def test_a_refused_request_is_listed_and_found(mesh):
    request_id = mesh.request([5], 1, top_p=2).headers["x-request-id"]
    assert logged(mesh, request_id)["error"] == "bad request: top_p"
    assert mesh.get("/requests").json()["refused"][:1] == found(mesh, request_id)


def test_a_running_request_stays_listed_and_is_logged_when_its_client_leaves(mesh):
    with mesh.request([5], 4000, stream=True, n=8) as running:
        stream = events(running)
        next(stream)
        request_id = running.headers["x-request-id"]
        for _ in range(4):
            mesh.request([[5]] * 16, 1)
        listed = mesh.get("/requests").json()["requests"]
        assert [entry["outcome"] for entry in listed if entry["id"] == request_id] == [
            "running"
        ] * 8
    line = logged(mesh, request_id)
    assert (line["status"], line["outcome"], line["answers"]) == ("200", "cancelled", "8")
    mesh.await_idle()


@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize"])
def test_a_client_that_leaves_before_it_has_a_status_is_logged_as_499(mesh, path):
    head = f"POST {path} HTTP/1.1\r\nX-Request-Id: left{path}\r\nContent-Length: 99\r\n\r\n{{"
    with socket.create_connection(("127.0.0.1", urlsplit(mesh.url).port)) as connection:
        connection.sendall(head.encode())
    line = logged(mesh, f"left{path}")
    assert (line["status"], line["outcome"]) == ("499", "cancelled")


def test_each_grpc_call_is_logged_and_gets_its_id_back(mesh):
    def named(request_id):
        return {"metadata": [("x-request-id", request_id)]}

    with grpc.insecure_channel(mesh.get("/mesh").json()["grpc"]) as channel:
        stub = InferenceStub(channel)
        answered = stub.Generate(GenerateRequest(prompt="a", max_tokens=1), **named("rpc-answered"))
        first, *_ = answered
        refused = stub.Tokenize.future(TokenizeRequest(model="other"), **named("rpc-refused"))
        assert refused.code() is grpc.StatusCode.NOT_FOUND
        long = GenerateRequest(prompt="a", max_tokens=4000, ignore_eos=True)
        cancelled = stub.Generate(long, **named("rpc-cancelled"))
        next(cancelled)
        cancelled.cancel()
        stub.ListModels(ListModelsRequest(), **named("rpc-listed"))
    assert ("x-request-id", "rpc-answered") in answered.trailing_metadata()
    assert ("x-request-id", "rpc-refused") in refused.trailing_metadata()
    lines = [logged(mesh, f"rpc-{name}") for name in ("answered", "refused", "cancelled", "listed")]
    assert [line["status"] for line in lines] == ["OK", "NOT_FOUND", "CANCELLED", "OK"]
    assert lines[0]["route"] == "pdmesh.v1.Inference/Generate"
    assert lines[0]["response_id"] == first.request_id
    mesh.await_idle()
