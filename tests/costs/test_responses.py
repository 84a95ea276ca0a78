"""What the costliest bodies of the Responses API cost, and what its streams keep."""

import contextlib

import orjson
import pytest
import requests
from pdmesh.gateway.limits import MAX_KEYS, MAX_TOOLS
from pdmesh.gateway.responses.replies import MAX_ECHO_BYTES

from tests.support.costs import MAX_KEPT_BYTES, MAX_REFUSAL_CPU_S
from tests.support.gateway_costs import gateway_cpu_s, gateway_process, start_background_process
from tests.support.processes import PATIENCE_S

MAX_GATEWAY_CPU_S = 0.25
NUM_PARTS = MAX_KEYS // 3 - 9
CALL = {"type": "function_call", "call_id": "a", "name": "f"}


def function(name="f", **fields):
    return {"type": "function", "name": name} | fields


def send(mesh, body):
    data = orjson.dumps({"input": "hi"} | body)
    return requests.post(f"{mesh.url}/v1/responses", data=data, stream=True, timeout=PATIENCE_S)


def described_namespace():
    functions = [function(f"f{index}") for index in range(MAX_TOOLS)]
    return {"type": "namespace", "name": "n", "description": "a" * 7_000_000, "tools": functions}


BODIES = {
    "messages": lambda: {"input": [{"role": "user", "content": "a b c"}] * NUM_PARTS},
    "calls": lambda: {"input": [CALL] * NUM_PARTS},
    "empty namespaces": lambda: {
        "tools": [{"type": "namespace", "name": "n", "tools": []}] * NUM_PARTS
    },
    "a description for each function": lambda: {"tools": [described_namespace()]},
    "an echo that outgrows its body": lambda: {
        "tools": [function(parameters={"enum": [1e15] * 400_000})],
        "tool_choice": "none",
    },
    "bad metadata": lambda: {"metadata": dict.fromkeys(map(str, range(MAX_KEYS - 9)), 0)},
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_just_under_the_limits_costs_bounded_cpu_time(mesh, name):
    body = BODIES[name]() | {"max_output_tokens": 10**6}  # This spares the workers.
    start_background_process(mesh)
    with gateway_cpu_s(mesh) as spent, send(mesh, body) as response:
        assert response.status_code == 400
    assert spent.total_cpu_s < MAX_REFUSAL_CPU_S
    assert spent.cpu_s < MAX_GATEWAY_CPU_S


def test_streams_keep_the_tools_that_they_must_repeat_only_as_text(mesh):
    """As objects, each tool would take ten times as much."""
    tool = function(parameters={"enum": [0.5] * (MAX_ECHO_BYTES // 4 - 999)})
    body = {"tools": [tool], "tool_choice": "none", "stream": True, "ignore_eos": True}
    gateway = gateway_process(mesh)
    bytes_before = gateway.memory_info().rss
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            lines = stack.enter_context(send(mesh, body)).iter_lines(chunk_size=None)
            stack.callback(lines.close)
            assert b"event: response.output_text.delta" in lines
        assert mesh.metric("pdmesh_answers_active") == 8
        assert gateway.memory_info().rss - bytes_before < MAX_KEPT_BYTES
    mesh.await_idle()
