"""Seeded fuzzing of every route and RPC. FUZZ_ROUNDS lengthens a run, and FUZZ_SEED varies it."""

import contextlib
import copy
import json
import os
import random
import re
import socket
from collections import Counter
from urllib.parse import urlsplit

import grpc
import pytest
import requests
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

from pdmesh.kv_transfer.protocol import negotiation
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

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 120))
SEED = os.environ.get("FUZZ_SEED", "0")
pytestmark = pytest.mark.timeout(180 + ROUNDS)

# None of these strings is an address at which a server could be reached.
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
    "presence_penalty": 0,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1},
    "stop": ["a"],
    "stream": False,
    "stream_options": {"include_usage": True},
    "stream_interval": 2,
    "stop_token_ids": [1],
    "cache_salt": "",
    "model": "tiny",
}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "b", "tool_call_id": "1"},
]
CHAT = {"messages": MESSAGES, "tools": [TOOL], "chat_template_kwargs": {}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "c"}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "b"},
    ],
    "instructions": "a",
    "tools": [{"type": "function", **TOOL["function"]}],
    "text": {"format": {"type": "json_schema", **FORMAT["json_schema"]}},
    "reasoning": {"effort": "low"},
    "max_output_tokens": 4,
    "top_logprobs": 2,
    "stream": True,
}
THOUGHT = {"type": "thinking", "thinking": "c", "signature": "d"}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
MESSAGE = {
    "messages": [
        MESSAGES[0],
        {"role": "assistant", "content": [THOUGHT, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b"}]},
    ],
    "system": "a",
    "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "stop_sequences": ["a"],
    "max_tokens": 4,
    "top_k": 5,
    "stream": True,
}
BODIES = {
    "/v1/completions": SAMPLING | {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 2},
    "/v1/chat/completions": SAMPLING | CHAT | {"tool_choice": "auto", "response_format": FORMAT},
    "/v1/responses": RESPONSE,
    "/v1/messages": MESSAGE,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5, 6]},
}


@pytest.fixture(scope="module")
def running(model):
    with Cluster(model) as mesh:
        mesh.processes = [
            mesh.bootstrap(),
            # If gRPC's core aborts the gateway, it says why only with this setting.
            mesh.gateway(reasoning_parser="qwen3", env={"GRPC_VERBOSITY": "ERROR"}),
        ]
        for name in ("prefill-0", "decode-0"):
            settings = (
                {"speculative_algorithm": "ngram"} if "decode" in name else {"hold_timeout_s": 1}
            )
            mesh.processes.append(mesh.worker(name, context_length=640, **settings))
        mesh.await_paired("decode-0", "prefill-0")
        yield mesh


@pytest.fixture
def mesh(running, reference):
    def all_are_healthy():
        for process in running.processes:
            assert process.popen.poll() is None, process.output[-4000:]
            assert "Traceback" not in process.output
        return True

    all_are_healthy()
    yield running
    eventually(lambda: all_are_healthy() and set(running.workers()) == {"prefill-0", "decode-0"})
    running.await_idle()
    all_are_healthy()
    eventually(running.is_ready)
    prompt = tiny.prompt_of(30)
    assert running.tokens(prompt, 4) == reference.greedy(prompt, 4)


def json_elements(value):
    """Yields a (container, key) pair for every element of a JSON value, at any depth."""
    if isinstance(value, dict):
        keys = value.keys()
    elif isinstance(value, list):
        keys = range(len(value))
    else:
        return
    for key in keys:
        yield value, key
        yield from json_elements(value[key])


def mutated_json(rng, body):
    body = copy.deepcopy(body)
    for _ in range(rng.choice([1, 1, 2, 4])):
        if not body:
            break
        container, key = rng.choice(list(json_elements(body)))
        same_type = {int: INTEGERS + FLOATS, float: FLOATS, str: TEXTS, bool: [True, False]}
        anything = [*INTEGERS, *TEXTS, None, True, [], {}, [[]], [None], {"a": {}}, 10**30, TOOL]
        if rng.random() < 0.15:
            del container[key]
        else:
            pool = same_type.get(type(container[key]), anything) if rng.random() < 0.6 else anything
            container[key] = copy.deepcopy(rng.choice(pool))
    return body


def garbled(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


@pytest.mark.parametrize("path", BODIES)
def test_fuzzed_http_bodies_cause_no_server_error(mesh, path):
    rng = random.Random(SEED + path)
    statuses = Counter()
    unchanged = requests.post(mesh.url + path, json=BODIES[path], timeout=60)
    assert unchanged.status_code == 200, unchanged.text
    for _ in range(2 * ROUNDS):
        data = json.dumps(mutated_json(rng, BODIES[path])).encode()
        data = garbled(rng, data) if rng.random() < 0.1 else data
        response = requests.post(mesh.url + path, data=data, timeout=60)
        assert response.status_code in (200, 400, 404), (data, response.text)
        assert not re.search("server_error|api_error", response.text), (data, response.text)
        statuses[response.status_code] += 1
    assert statuses[200] > 0
    assert statuses[400] > 0


def test_fuzzed_http_framing_causes_no_server_error(mesh):
    rng = random.Random(SEED)
    whole = [
        b'POST /detokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 15\r\n\r\n{"tokens": [5]}',
        b"POST /v1/completions HTTP/1.1\r\ntraceparent: 00-1-1-01\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
        b"GET /v1/models/%ff%00 HTTP/1.1\r\nAuthorization: Bearer a\r\nHost: [\r\n\r\n",
    ]
    for _ in range(2 * ROUNDS):
        data = garbled(rng, rng.choice(whole))
        with socket.create_connection(("127.0.0.1", urlsplit(mesh.url).port), 0.05) as connection:
            connection.sendall(data)
            # The gateway may be waiting for the rest of the request.
            with contextlib.suppress(TimeoutError, ConnectionResetError):
                assert not connection.recv(12).startswith(b"HTTP/1.1 5"), data


def random_scalar(rng, field):
    kind = field.cpp_type
    if kind == FieldDescriptor.CPPTYPE_STRING:
        text = rng.choice(TEXTS)
        return text.encode() if field.type == FieldDescriptor.TYPE_BYTES else text
    if kind in (FieldDescriptor.CPPTYPE_DOUBLE, FieldDescriptor.CPPTYPE_FLOAT):
        return rng.choice([*FLOATS, float("nan"), float("inf")])
    if kind == FieldDescriptor.CPPTYPE_BOOL:
        return rng.randrange(2) == 1
    if kind == FieldDescriptor.CPPTYPE_ENUM:
        return rng.randrange(6)
    return rng.choice(INTEGERS)


def mutate_message(rng, message):
    """Changes one field of a protobuf message, at any depth."""
    if not message.DESCRIPTOR.fields:
        return
    present = [field for field, _ in message.ListFields()]
    field = rng.choice([*message.DESCRIPTOR.fields, *present, *present])
    value = getattr(message, field.name)
    with contextlib.suppress(ValueError):  # The number may not fit the field.
        if rng.random() < 0.1:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key, entry = field.message_type.fields
            value[random_scalar(rng, key)] = random_scalar(rng, entry)
        elif field.message_type and field.is_repeated:
            mutate_message(rng, rng.choice(value) if value and rng.random() < 0.7 else value.add())
        elif field.message_type:
            mutate_message(rng, value)
        elif field.is_repeated:
            value.extend([random_scalar(rng, field)] * rng.choice([1, 1, 50]))
        else:
            setattr(message, field.name, random_scalar(rng, field))


def valid_messages(mesh):
    """Returns a valid message of each type to mutate, and each service's server addresses."""
    with grpc.insecure_channel(mesh.address) as channel:
        records = BootstrapStub(channel).ListWorkers(bootstrap_pb2.ListWorkersRequest()).workers
    prefill, decode = sorted(records, key=lambda record: record.info.role)
    handshake = negotiation.handshake_request(decode.info, prefill.info.incarnation, ["grpc"])
    with grpc.insecure_channel(prefill.info.address) as channel:
        (endpoint,) = PrefillStub(channel).Handshake(handshake).agreement.endpoints
    owner, memory = endpoint.metadata.decode().split("@")
    # The impostor has the real decode worker's address.
    decode.info.id = decode.info.incarnation = "impostor"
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
SERVICES = [service for file in FILES for service in file.DESCRIPTOR.services_by_name.values()]
METHODS = [method for service in SERVICES for method in service.methods]
ALLOWED_CODES = {
    "OK",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "UNAVAILABLE",
    "ABORTED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "OUT_OF_RANGE",
}


@pytest.mark.parametrize(
    "method",
    [m for m in METHODS if m.name not in ("Drain", "SwitchRole")],  # They would end a worker.
    ids=lambda method: method.full_name,
)
def test_fuzzed_rpcs_end_with_an_expected_status(mesh, method):
    rng = random.Random(SEED + method.full_name)
    kind = message_factory.GetMessageClass(method.input_type)
    templates, servers = valid_messages(mesh)
    is_endless = method.name.startswith(("Watch", "Follow", "Lock"))
    allowed_codes = ALLOWED_CODES | {"DEADLINE_EXCEEDED"} if is_endless else ALLOWED_CODES
    is_complex = len(kind.DESCRIPTOR.fields) > 1 or kind in templates
    rounds = 3 * ROUNDS if is_complex else ROUNDS
    with contextlib.ExitStack() as stack:
        addresses = servers[method.containing_service.name]
        channels = [stack.enter_context(grpc.insecure_channel(address)) for address in addresses]
        path = f"/{method.containing_service.full_name}/{method.name}"
        for _ in range(rounds):
            sent = [copy.deepcopy(templates.get(kind, kind()))]
            for _ in range(rng.choice([1, 1, 2, 5])):
                mutate_message(rng, sent[0])
            for _ in range(rng.randrange(3) if method.client_streaming else 0):
                sent.append(rng.choice([kind(), copy.deepcopy(sent[0])]))
                mutate_message(rng, sent[-1])
            start = rng.choice(channels).stream_stream(path, kind.SerializeToString)
            call = start(iter(sent), timeout=0.02 if is_endless else 60)
            with contextlib.suppress(grpc.RpcError):
                list(call)
            assert call.code().name in allowed_codes, (str(sent)[:2000], call.details())


def test_a_drain_request_with_unknown_fields_still_drains_each_worker(running):
    for worker in running.workers().values():
        with grpc.insecure_channel(worker["address"]) as channel:
            channel.unary_unary("/pdmesh.v1.Worker/Drain")(b"\x08\x01\x12\x03abc", timeout=60)
    assert [process.wait() for process in running.processes[2:]] == [0, 0]
