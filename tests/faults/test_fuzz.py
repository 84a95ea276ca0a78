"""Seeded nonsense for every route and RPC. FUZZ_ROUNDS and FUZZ_SEED make a longer or other run."""

import contextlib
import copy
import json
import os
import random
import socket
from collections import Counter
from urllib.parse import urlsplit

import grpc
import pytest
import requests
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

from pdmesh.handoff import negotiation
from pdmesh.v1 import (
    bootstrap_pb2,
    decode_pb2,
    inference_pb2,
    prefill_pb2,
    transport_pb2,
    worker_pb2,
)
from pdmesh.v1.bootstrap_pb2_grpc import BootstrapStub
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from tests.support import tiny
from tests.support.processes import Cluster, eventually

ROUNDS, SEED = int(os.environ.get("FUZZ_ROUNDS", 120)), os.environ.get("FUZZ_SEED", "0")
pytestmark = pytest.mark.timeout(180 + ROUNDS)

# None is an address that anything could be dialled at.
TEXTS = [
    "",
    "a",
    "\0",
    "\n",
    "é😀",
    "%s {0} {{ 1 }}",
    "x" * 5000,
    "unix:x",
    "-1",
    "{}",
    "[",
    "auto",
]
TEXTS += [
    '{"type": "object"}',
    '{"$ref": "#"}',
    'start: "a"',
    "start: start",
    "user",
    "tool",
    "grpc",
]
INTEGERS = [0, 1, 2, 3, 15, 16, 17, 299, 300, 4096, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1, -1]
FLOATS = [0.0, 0.5, 1.0, -1.0, 2.0, 1e-320, 1e-30, 1e308]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "maximum": 9}},
    "required": ["a"],
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SAMPLING = {
    "max_tokens": 4,
    "n": 1,
    "temperature": 1,
    "top_p": 1,
    "top_k": 5,
    "min_p": 0,
    "seed": 1,
}
SAMPLING |= {
    "presence_penalty": 0,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1},
    "stop": ["a"],
}
SAMPLING |= {"stream": False, "stream_options": {"include_usage": True}, "stream_interval": 2}
SAMPLING |= {"stop_token_ids": [1], "cache_salt": "", "model": "tiny"}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "b", "tool_call_id": "1"},
]
CHAT = {"messages": MESSAGES, "tools": [TOOL], "chat_template_kwargs": {}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
BODIES = {
    "/v1/completions": SAMPLING | {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 2},
    "/v1/chat/completions": SAMPLING | CHAT | {"tool_choice": "auto", "response_format": FORMAT},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5, 6]},
}


@pytest.fixture(scope="module")
def running(model):
    with Cluster(model) as mesh:
        mesh.processes = [mesh.bootstrap(), mesh.gateway(reasoning_parser="qwen3")]
        for name in ("prefill-0", "decode-0"):
            own = {"speculative_algorithm": "ngram"} if "decode" in name else {"hold_timeout_s": 1}
            mesh.processes.append(mesh.worker(name, context_length=400, **own))
        mesh.await_paired("decode-0", "prefill-0")
        yield mesh


@pytest.fixture
def mesh(running, reference):
    def all_are_well():
        for process in running.processes:
            assert process.popen.poll() is None, process.output[-4000:]
            assert "Traceback" not in process.output
        return True

    all_are_well()
    yield running
    eventually(lambda: all_are_well() and set(running.workers()) == {"prefill-0", "decode-0"})
    running.await_idle()
    all_are_well()
    eventually(running.is_ready)
    prompt = tiny.prompt_of(30)
    assert running.tokens(prompt, 4) == reference.greedy(prompt, 4)


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(chance, body):
    body = copy.deepcopy(body)
    for _ in range(chance.choice([1, 1, 2, 4])):
        if not body:
            break
        holder, key = chance.choice(list(places(body)))
        alike = {int: INTEGERS + FLOATS, float: FLOATS, str: TEXTS, bool: [True, False]}
        anything = [*INTEGERS, *TEXTS, None, True, [], {}, [[]], [None], {"a": {}}, 10**30, TOOL]
        if chance.random() < 0.15:
            del holder[key]
        else:
            pool = alike.get(type(holder[key]), anything) if chance.random() < 0.6 else anything
            holder[key] = copy.deepcopy(chance.choice(pool))
    return body


def garbled(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
    return bytes(data)


@pytest.mark.parametrize("path", BODIES)
def test_http_bodies(mesh, path):
    chance, statuses = random.Random(SEED + path), Counter()
    for _ in range(2 * ROUNDS):
        data = json.dumps(mutated(chance, BODIES[path])).encode()
        data = garbled(chance, data) if chance.random() < 0.1 else data
        response = requests.post(mesh.url + path, data=data, timeout=60)
        assert response.status_code in (200, 400, 404), (data, response.text)
        assert "server_error" not in response.text, (data, response.text)
        statuses[response.status_code] += 1
    assert statuses[200] > 0 < statuses[400]


def test_http_framing(mesh):
    chance = random.Random(SEED)
    whole = [
        b'POST /detokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 15\r\n\r\n{"tokens": [5]}',
        b"POST /v1/completions HTTP/1.1\r\ntraceparent: 00-1-1-01\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
        b"GET /v1/models/%ff%00 HTTP/1.1\r\nAuthorization: Bearer a\r\nHost: [\r\n\r\n",
    ]
    for _ in range(2 * ROUNDS):
        data = garbled(chance, chance.choice(whole))
        with socket.create_connection(("127.0.0.1", urlsplit(mesh.url).port), 0.05) as connection:
            connection.sendall(data)
            with contextlib.suppress(TimeoutError, ConnectionResetError):  # It may await the rest.
                assert not connection.recv(12).startswith(b"HTTP/1.1 5"), data


def scalar(chance, field):
    kind = field.cpp_type
    if kind == FieldDescriptor.CPPTYPE_STRING:
        text = chance.choice(TEXTS)
        return text.encode() if field.type == FieldDescriptor.TYPE_BYTES else text
    if kind in (FieldDescriptor.CPPTYPE_DOUBLE, FieldDescriptor.CPPTYPE_FLOAT):
        return chance.choice([*FLOATS, float("nan"), float("inf")])
    if kind in (FieldDescriptor.CPPTYPE_BOOL, FieldDescriptor.CPPTYPE_ENUM):
        return (
            chance.randrange(2) == 1
            if kind == FieldDescriptor.CPPTYPE_BOOL
            else chance.randrange(6)
        )
    return chance.choice(INTEGERS)


def mutate(chance, message):
    """Changes one field, at any depth."""
    if not message.DESCRIPTOR.fields:
        return
    present = [field for field, _ in message.ListFields()]
    field = chance.choice([*message.DESCRIPTOR.fields, *present, *present])
    value = getattr(message, field.name)
    with contextlib.suppress(ValueError):  # A number that the field can't hold.
        if chance.random() < 0.1:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key, entry = field.message_type.fields
            value[scalar(chance, key)] = scalar(chance, entry)
        elif field.message_type and field.is_repeated:
            mutate(chance, chance.choice(value) if value and chance.random() < 0.7 else value.add())
        elif field.message_type:
            mutate(chance, value)
        elif field.is_repeated:
            value.extend([scalar(chance, field)] * chance.choice([1, 1, 50]))
        else:
            setattr(message, field.name, scalar(chance, field))


def valid_messages(mesh):
    """By type, where to start from; and by service, its servers."""
    with grpc.insecure_channel(mesh.address) as channel:
        records = BootstrapStub(channel).ListWorkers(bootstrap_pb2.ListWorkersRequest()).workers
    prefill, decode = sorted(records, key=lambda record: record.info.role)
    handshake = negotiation.handshake_request(decode.info, prefill.info.incarnation, ["grpc"])
    with grpc.insecure_channel(prefill.info.address) as channel:
        (endpoint,) = PrefillStub(channel).Handshake(handshake).agreement.endpoints
    owner, memory = endpoint.metadata.decode().split("@")
    decode.info.id = decode.info.incarnation = "impostor"  # At the real one's address.
    prompt = {"token_ids": tiny.prompt_of(40), "sampling": {"temperature": 1}}
    choices = [{"incarnation": prefill.info.incarnation}]
    messages = [
        handshake,
        prefill_pb2.PrefillRequest(open={"handshake": handshake, **prompt}),
        decode_pb2.DecodeGenerateRequest(**prompt, max_tokens=4, prefills=choices),
        decode_pb2.MeasureLinkRequest(prefill_incarnation="nobody"),
        inference_pb2.GenerateRequest(messages=[{"role": "user", "content": "a"}], max_tokens=4),
        inference_pb2.TokenizeRequest(prompt="a"),
        bootstrap_pb2.RegisterRequest(worker=decode),
        transport_pb2.ReadRequest(owner=owner, offsets=[0], lengths=[64]),
    ]
    servers = {
        "Bootstrap": [mesh.address],
        "Inference": [mesh.get("/mesh").json()["grpc"]],
        "Decode": [decode.info.address],
        "Prefill": [prefill.info.address],
        "Worker": [prefill.info.address, decode.info.address],
        "Memory": [memory],
    }
    return {type(message): message for message in messages}, servers


FILES = [bootstrap_pb2, decode_pb2, inference_pb2, prefill_pb2, transport_pb2, worker_pb2]
METHODS = [m for f in FILES for s in f.DESCRIPTOR.services_by_name.values() for m in s.methods]
ANSWERS = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "UNAVAILABLE", "ABORTED", "RESOURCE_EXHAUSTED"}
ANSWERS |= {"FAILED_PRECONDITION", "OUT_OF_RANGE"}


@pytest.mark.parametrize(
    "method", [m for m in METHODS if m.name != "Drain"], ids=lambda method: method.full_name
)
def test_rpcs(mesh, method):
    chance, kind = (
        random.Random(SEED + method.full_name),
        message_factory.GetMessageClass(method.input_type),
    )
    starts, servers = valid_messages(mesh)
    is_endless = method.name.startswith(("Watch", "Follow"))
    answers = ANSWERS | {"DEADLINE_EXCEEDED"} if is_endless else ANSWERS
    with contextlib.ExitStack() as stack:
        addresses = servers[method.containing_service.name]
        channels = [stack.enter_context(grpc.insecure_channel(address)) for address in addresses]
        path = f"/{method.containing_service.full_name}/{method.name}"
        for _ in range(ROUNDS * (3 if len(kind.DESCRIPTOR.fields) > 1 or kind in starts else 1)):
            sent = [copy.deepcopy(starts.get(kind, kind()))]
            for _ in range(chance.choice([1, 1, 2, 5])):
                mutate(chance, sent[0])
            for _ in range(chance.randrange(3) if method.client_streaming else 0):
                sent.append(chance.choice([kind(), copy.deepcopy(sent[0])]))
                mutate(chance, sent[-1])
            start = chance.choice(channels).stream_stream(path, kind.SerializeToString)
            call = start(iter(sent), timeout=0.02 if is_endless else 60)
            with contextlib.suppress(grpc.RpcError):
                list(call)
            assert call.code().name in answers, (str(sent)[:2000], call.details())


def test_drain_with_fields_that_it_does_not_know_ends_each_worker_well(running):
    for worker in running.workers().values():
        with grpc.insecure_channel(worker["address"]) as channel:
            channel.unary_unary("/pdmesh.v1.Worker/Drain")(b"\x08\x01\x12\x03abc", timeout=60)
    assert [process.wait() for process in running.processes[2:]] == [0, 0]
