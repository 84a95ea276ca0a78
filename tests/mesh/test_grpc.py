"""Tests the gRPC services of a running mesh, mostly through grpcurl."""

import functools
import json
import re
import shutil
import subprocess

import grpc
import pytest

from pdmesh.v1 import decode_pb2, decode_pb2_grpc, inference_pb2, inference_pb2_grpc
from tests.support import tiny
from tests.support.needs import need


@pytest.fixture(scope="module")
def addresses(mesh):
    view = mesh.get("/mesh").json()
    workers = {worker["role"]: worker["address"] for worker in view["workers"]}
    return workers | {"gateway": view["grpc"], "bootstrap": view["bootstrap"]}


def grpcurl(address, *arguments, data=None, token=None):
    need(shutil.which("grpcurl"), "grpcurl")
    body = ["-d", json.dumps(data)] if data else []
    header = ["-H", f"authorization: Bearer {token}"] if token else []
    command = ["grpcurl", "-plaintext", *header, *body, address, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def messages(result):
    assert result.returncode == 0, result.stderr
    # Versions of grpcurl differ in how they spell field names.
    text = re.sub(r'"\w+":', lambda key: re.sub("([A-Z])", r"_\1", key[0]).lower(), result.stdout)
    return json.loads("[" + text.replace("}\n{", "},{") + "]")


@pytest.mark.parametrize(
    ("role", "service"),
    [
        ("gateway", "Inference"),
        ("bootstrap", "Bootstrap"),
        ("prefill", "Prefill"),
        ("decode", "Decode"),
    ],
)
def test_every_server_has_reflection_and_health(addresses, role, service):
    name = f"pdmesh.v1.{service}"
    assert name in grpcurl(addresses[role], "list").stdout.split()
    assert "rpc " in grpcurl(addresses[role], "describe", name).stdout
    health = grpcurl(addresses[role], "grpc.health.v1.Health/Check", data={"service": name})
    assert messages(health) == [{"status": "SERVING"}]


def test_grpcurl_generates_tokens_and_lists_the_models(addresses, reference):
    chat = [{"role": "user", "content": "hello"}]
    prompt = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    request = {"messages": chat, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    request["cache_salt"] = "unused before"
    replies = messages(grpcurl(addresses["gateway"], "pdmesh.v1.Inference/Generate", data=request))
    assert [reply["token"].get("id", 0) for reply in replies] == reference.greedy(prompt, 8)
    assert replies[-1]["finish_reason"] == "FINISH_REASON_LENGTH"
    assert replies[-1]["usage"] == {"prompt_tokens": len(prompt), "completion_tokens": 8}
    models = messages(grpcurl(addresses["gateway"], "pdmesh.v1.Inference/ListModels"))
    assert models == [{"models": [{"id": "tiny", "context_length": 4096}]}]


def test_grpcurl_lists_workers_and_tries_a_handshake(mesh, addresses):
    with_token = functools.partial(grpcurl, token=mesh.credentials.token)
    (listing,) = messages(with_token(addresses["bootstrap"], "pdmesh.v1.Bootstrap/ListWorkers"))
    assert sorted(worker["info"]["id"] for worker in listing["workers"]) == [
        "decode-0",
        "prefill-0",
    ]
    decode = next(w["info"] for w in listing["workers"] if w["info"]["id"] == "decode-0")
    rank = decode["geometries"][0] | {"layout": "KV_LAYOUT_HND"}
    request = {f"dst_{key}": rank[key] for key in ("page_size", "kv_item_len", "layout", "dtype")}
    request |= {
        key: decode[key] for key in ("protocol_version", "fingerprint", "transports", "policy")
    }
    request["dst_ranks"] = [rank]
    method = "pdmesh.v1.Prefill/Handshake"
    (reply,) = messages(with_token(addresses["prefill"], method, data=request))
    assert reply["agreement"]["terms"]["converted"]
    (reply,) = messages(
        with_token(addresses["prefill"], method, data=request | {"dst_kv_item_len": 1})
    )
    assert [mismatch["field"] for mismatch in reply["refusal"]["mismatches"]] == ["dst_ranks"]


def test_a_bad_grpc_request_has_a_status_that_names_the_field(addresses):
    request = {"prompt": "a", "top_p": 7}
    result = grpcurl(addresses["gateway"], "pdmesh.v1.Inference/Generate", data=request)
    assert "InvalidArgument" in result.stderr
    assert '"field": "top_p"' in result.stderr


def test_cancelling_a_grpc_call_frees_its_pages(mesh, addresses):
    request = inference_pb2.GenerateRequest(token_ids=tiny.prompt_of(40), ignore_eos=True)
    with grpc.insecure_channel(addresses["gateway"]) as channel:
        call = inference_pb2_grpc.InferenceStub(channel).Generate(request)
        next(call)
        assert mesh.workers()["decode-0"]["pages_in_use"] >= 3
        call.cancel()
        mesh.await_idle()


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"token_ids": []}, "INVALID_ARGUMENT"),
        ({"token_ids": [300]}, "INVALID_ARGUMENT"),
        ({"max_tokens": 0}, "INVALID_ARGUMENT"),
        ({"max_tokens": 4096}, "INVALID_ARGUMENT"),
        ({"sampling": {"temperature": float("nan")}}, "INVALID_ARGUMENT"),
        ({"decode_incarnation": "earlier"}, "UNAVAILABLE"),
        ({"prefills": [{"incarnation": "unknown"}]}, "UNAVAILABLE"),
        ({"replica": 1}, "INVALID_ARGUMENT"),
    ],
)
def test_a_decode_worker_refuses_an_invalid_generate_request(mesh, addresses, change, code):
    request = decode_pb2.DecodeGenerateRequest(**{"token_ids": [5], "max_tokens": 1} | change)
    channel = mesh.credentials.blocking_channel(addresses["decode"])
    with channel, pytest.raises(grpc.RpcError) as raised:
        next(decode_pb2_grpc.DecodeStub(channel).Generate(request))
    assert raised.value.code().name == code
    assert mesh.is_ready()
