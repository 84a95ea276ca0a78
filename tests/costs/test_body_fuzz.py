"""Seeded bodies that sit just under the limits, checked for what they cost.

FUZZ_ROUNDS lengthens a run, and FUZZ_SEED varies it.
"""

import contextlib
import gc
import os
import random
import shutil
import time

import grpc
import orjson
import pytest
import requests
from pdmesh.gateway import limits
from pdmesh.gateway.catalog import Catalog
from pdmesh.gateway.openai import jobs
from pdmesh.gateway.served_model import ServedModel

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import RequestError
from pdmesh.v1.inference_pb2 import DetokenizeRequest, GenerateRequest, TokenizeRequest
from tests.costs.conftest import CONTEXT_LENGTH, SMOLLM2_VOCAB_SIZE
from tests.support.costly_bodies import CHAT, COMPLETIONS
from tests.support.costs import MAX_REFUSAL_CPU_S, MB
from tests.support.gateway_costs import gateway_cpu_s
from tests.support.processes import PATIENCE_S

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 8))
SEED = os.environ.get("FUZZ_SEED", "0")
pytestmark = pytest.mark.timeout(180 + 10 * ROUNDS)

MAX_ANSWERED_CPU_S = 3.0
MAX_GATEWAY_CPU_S = 0.25
"""The gateway's own process moves a large body, and does little else with it."""
MAX_PEAK_BYTES = 600 * MB
ROOM_BYTES = limits.MAX_BODY_BYTES - 4096
TOO_MANY_TOKENS = 10**6
"""With this `max_tokens`, a request is refused only after all the gateway's work, and no step."""
UNITS = ["1 ", "1", "a", " ", "\n", "-", "😀", "é", "\0", "<|im_end|>", "The quick fox. ", "'s "]
USER = {"role": "user", "content": "a"}

# It does what published templates do: it looks ahead from each message, and indents its JSON.
DEMANDING_TEMPLATE = """{{ note }}
{% for tool in tools or [] %}<tool_call>{{ tool | tojson(indent=4) }}{% endfor %}
{% for message in messages %}
{% for later in messages[loop.index:] %}{% if later.role == "system" %}!{% endif %}{% endfor %}
{{ note }}{{ message.content | trim }}
{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
{% endfor %}"""


def just_under(rng, *bounds):
    return max(1, int(rng.choice(bounds) * rng.uniform(0.9, 1)))


def text(rng, max_bytes=ROOM_BYTES):
    unit = "".join(rng.sample(UNITS, rng.choice([1, 1, 2])))
    bounds = [limits.SMALL_BODY_BYTES, CONTEXT_LENGTH, 4 * CONTEXT_LENGTH, limits.MAX_TEXT_TOKENS]
    num_characters = just_under(rng, *bounds, limits.MAX_TEXT_CHARACTERS, max_bytes)
    return unit * min(num_characters // len(unit), max_bytes // (len(orjson.dumps(unit)) - 2))


def json_object(rng, max_bytes=ROOM_BYTES):
    """It is as full of one kind of thing as the limits allow, at some depth."""
    num_values = just_under(rng, min(limits.MAX_VALUES - 999, max_bytes // 4))
    num_parts = just_under(rng, min(limits.MAX_CONTAINERS // 2 - 999, max_bytes // 32))
    value = rng.choice(
        [
            lambda: [rng.choice([0, 0.5, ""])] * num_values,
            lambda: [rng.choice([[], {}])] * rng.choice([num_parts, num_values]),
            lambda: {f"k{index}": {"type": "string"} for index in range(num_parts)},
            lambda: text(rng, max_bytes),
        ]
    )()
    for _ in range(rng.choice([0, limits.MAX_DEPTH - 9]) if max_bytes > 999 else 0):
        value = [value]
    return {"properties": value}


def in_parts(rng, make, *counts):
    """Returns copies of one thing, which fill a body together."""
    count = just_under(rng, *counts)
    return [make(rng, ROOM_BYTES // count - 100)] * count


def chat_fields(rng):
    def messages():
        num_messages = limits.MAX_KEYS // 2
        contents = in_parts(rng, text, 1, 700, num_messages)
        return {"messages": [{"role": "user", "content": content} for content in contents]}

    def calls():
        def call(rng, max_bytes):
            arguments = orjson.dumps(json_object(rng, max_bytes // 2)).decode()
            return {"function": {"name": "f", "arguments": arguments}}

        many = in_parts(rng, call, 1, 100, limits.MAX_KEYS // 4)
        return {"messages": [{"role": "assistant", "tool_calls": many}]}

    def tools():
        schemas = enumerate(in_parts(rng, json_object, 1, 2, limits.MAX_TOOLS))
        functions = [{"name": f"f{index}", "parameters": schema} for index, schema in schemas]
        return {"tools": [{"type": "function", "function": each} for each in functions]}

    def options():
        note = rng.choice([text, json_object])(rng, ROOM_BYTES // 2)
        return {"messages": [USER] * rng.choice([1, 500]), "chat_template_kwargs": {"note": note}}

    return {"messages": [USER]} | rng.choice([messages, calls, tools, options])()


def token_ids(rng, max_bytes):
    token_id = rng.choice([5, rng.randrange(SMOLLM2_VOCAB_SIZE)])
    most = min(limits.MAX_VALUES, max_bytes // (len(str(token_id)) + 1), max_bytes // 4)
    return [token_id] * min(most, just_under(rng, CONTEXT_LENGTH, limits.MAX_TEXT_TOKENS, most))


def prompts(rng):
    return in_parts(rng, rng.choice([text, token_ids]), 1, 3, 9, limits.MAX_CHOICES)


def http_request(rng):
    refused = {"max_tokens": TOO_MANY_TOKENS}
    echo = {"echo": rng.random() < 0.3}
    return rng.choice(
        [
            lambda: (COMPLETIONS, refused | echo | {"prompt": prompts(rng)}),
            lambda: (CHAT, refused | chat_fields(rng)),
            lambda: (CHAT, refused | chat_fields(rng)),
            lambda: ("/tokenize", rng.choice([chat_fields, lambda _: {"prompt": text(rng)}])(rng)),
            lambda: ("/detokenize", {"tokens": token_ids(rng, ROOM_BYTES)}),
        ]
    )()


def grpc_request(rng):
    def repeated(**fields):
        """Serialized messages merge when they are joined, so this fills a message with entries."""
        entry = GenerateRequest(**fields).SerializeToString()
        return entry * just_under(rng, limits.MAX_CONTAINERS, ROOM_BYTES // len(entry))

    def batch():
        fields = [{"text" if isinstance(each, str) else "token_ids": each} for each in prompts(rng)]
        return GenerateRequest(prompts=fields).SerializeToString()

    def tools():
        texts = [orjson.dumps(each) for each in in_parts(rng, json_object, 1, limits.MAX_TOOLS)]
        offered = [{"name": f"f{index}", "parameters": each} for index, each in enumerate(texts)]
        return GenerateRequest(messages=[USER], tools=offered).SerializeToString()

    def crowded():
        calls = [{"role": "assistant", "tool_calls": [{}] * 1000}]
        entries = [{"messages": [{}]}, {"messages": [USER]}, {"tools": [{}]}, {"stop": [""]}]
        entries += [{"prompts": [{}]}, {"token_ids": [5] * 100}, {"messages": calls}]
        return repeated(**rng.choice(entries))

    method = rng.choice(["Generate"] * 4 + ["Tokenize", "Detokenize"])
    if method == "Tokenize":
        return method, TokenizeRequest(prompt=text(rng)).SerializeToString()
    if method == "Detokenize":
        return method, DetokenizeRequest(token_ids=token_ids(rng, ROOM_BYTES)).SerializeToString()
    refused = GenerateRequest(max_tokens=TOO_MANY_TOKENS).SerializeToString()
    return method, rng.choice([batch, tools, crowded, crowded])()[:ROOM_BYTES] + refused


def over_http(mesh, rng):
    path, body = http_request(rng)
    data = orjson.dumps(body)

    def send():
        response = requests.post(mesh.url + path, data=data, timeout=PATIENCE_S)
        assert response.status_code in (200, 400, 413), response.text[:300]
        return response.text[:200] if response.status_code != 200 else None

    return path, data, send


def over_grpc(mesh, rng):
    method, data = grpc_request(rng)
    address = mesh.get("/mesh").json()["grpc"]

    def send():
        with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:
            call = channel.unary_stream(f"/pdmesh.v1.Inference/{method}")(data, PATIENCE_S)
            with contextlib.suppress(grpc.RpcError):
                list(call)
        assert call.code().name in ("OK", "INVALID_ARGUMENT"), call.details()
        return call.details() or None

    return method, data, send


@pytest.fixture(scope="module")
def measured(mesh):
    bytes_before = mesh.meter.memory_bytes()
    yield mesh
    mesh.meter.await_memory_back(bytes_before, PATIENCE_S)


@pytest.mark.parametrize("make_request", [over_http, over_grpc])
def test_bodies_just_under_the_limits_cost_bounded_cpu_time_and_memory(measured, make_request):
    for round_ in range(ROUNDS):
        route, data, send = make_request(measured, random.Random(f"{SEED} {round_}"))
        with measured.meter.measuring() as cost, gateway_cpu_s(measured) as gateway:
            refusal = send()
        case = (round_, route, len(data), data[:150], refusal, cost, gateway)
        assert cost.cpu_s < (MAX_REFUSAL_CPU_S if refusal else MAX_ANSWERED_CPU_S), case
        assert cost.peak_bytes < MAX_PEAK_BYTES, case
        assert gateway.cpu_s < MAX_GATEWAY_CPU_S, case


@pytest.fixture
def no_collections():
    """The gateway's background process collects no garbage during a job."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
def test_chats_just_under_the_limits_cost_a_demanding_template_bounded_cpu_time(
    wide_model, tmp_path
):
    folder = shutil.copytree(wide_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(DEMANDING_TEMPLATE)
    preprocessor = ServedModel(GatewaySettings(model="m"), folder).preprocessor()
    for round_ in range(ROUNDS):
        data = orjson.dumps(chat_fields(random.Random(f"{SEED} {round_}")))
        started_s = time.thread_time()
        with contextlib.suppress(RequestError):
            preprocessor.prepare(jobs.chat(data, Catalog([preprocessor])).request)
        assert time.thread_time() - started_s < MAX_REFUSAL_CPU_S, (round_, data[:150])
