"""pdmesh.client, and through it the features of the gRPC API."""

import asyncio
import json
import subprocess
import sys

import pytest

from pdmesh import client as sdk
from tests.support import tiny
from tests.support.ports import free_port
from tests.support.processes import eventually

PROMPT = tiny.prompt_of(20)
CHAT = [{"role": "user", "content": "hello"}]
LAMP = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def address(mesh):
    return mesh.get("/mesh").json()["grpc"]


@pytest.fixture
def client(address):
    with sdk.Client(address, timeout_s=60) as client:
        yield client


def ids(tokens):
    return [token.id for token in tokens]


def test_importing_the_client_loads_neither_torch_nor_tokenizers():
    check = "import sys, pdmesh.client; sys.exit(bool({'torch', 'tokenizers'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_client_gets_the_same_answers_as_the_http_api(mesh, client):
    options = {"temperature": 1.2, "min_p": 0.05, "seed": 3, "presence_penalty": 1, "stop": "fox"}
    options |= {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "logit_bias": {7: 3}}
    options |= {"echo": True, "logprobs": 1, "stream_interval": 4, "n": 2, "ignore_eos": True}
    answers = client.generate_all([PROMPT, "the dog"], max_tokens=9, **options)
    choices = mesh.request([PROMPT, "the dog"], 9, **options).json()["choices"]
    assert [(a.text, ids(a.tokens), a.finish_reason) for a in answers] == [
        (choice["text"], choice["token_ids"], choice["finish_reason"]) for choice in choices
    ]
    first = answers[0]
    logprobs = [token.logprob for token in first.prompt + first.tokens]
    assert logprobs[1:] == choices[0]["logprobs"]["token_logprobs"][1:]
    assert (ids(first.prompt), first.usage.completion_tokens) == (PROMPT, 9)
    assert first.trace_id in mesh.get("/requests").text


def test_the_client_sends_json_schemas_and_completes_a_round_of_tool_use(client):
    assert set(json.loads(client.generate(CHAT, json_schema=LAMP).text)) == {"on"}
    tools = [{"name": "other"}, {"name": "lamp", "parameters": LAMP}]
    answer = client.generate(CHAT, tools=tools, tool_choice="lamp")
    (call,) = answer.tool_calls
    assert (answer.finish_reason, call.name, set(json.loads(call.arguments))) == (
        "tool_calls",
        "lamp",
        {"on"},
    )
    turns = [*CHAT, answer.message, {"role": "tool", "content": "lit", "tool_call_id": call.id}]
    text = client.detokenize(client.tokenize(turns))
    assert call.arguments in text
    assert "<tool_response>\nlit\n</tool_response>" in text


def test_the_client_lists_models_and_tokenizes(client, reference):
    assert [(model.id, model.context_length) for model in client.models()] == [("tiny", 4096)]
    assert client.tokenize("the lazy dog") == reference.tokenizer.encode("the lazy dog")


def test_the_client_raises_a_typed_error_for_each_failure(client):
    with pytest.raises(sdk.InvalidRequestError) as raised:
        client.generate(PROMPT, top_p=2)
    assert raised.value.field == "top_p"
    with pytest.raises(sdk.InvalidRequestError):
        client.generate(PROMPT, max_tokens=-1)
    with pytest.raises(sdk.InvalidRequestError):
        client.generate("a" * (9 << 20))
    with pytest.raises(sdk.NotFoundError):
        client.generate(PROMPT, model="other")
    with pytest.raises(TypeError, match="temprature"):
        client.generate(PROMPT, temprature=1)
    with pytest.raises(ValueError, match="HOST:PORT"):
        sdk.Client("http://127.0.0.1:8000")
    with sdk.Client(f"127.0.0.1:{free_port()}") as nowhere, pytest.raises(sdk.UnavailableError):
        nowhere.models()


def was_cut_short(mesh):
    mesh.await_idle()

    def newest_if_ended():
        request = mesh.get("/requests").json()["requests"][0]
        return request["outcome"] != "running" and request

    newest = eventually(newest_if_ended)
    return newest["outcome"] == "cancelled" and newest["completion_tokens"] < 4000


def test_a_deadline_or_leaving_a_stream_stops_the_work(mesh, client):
    with pytest.raises(sdk.DeadlineExceededError):
        client.generate(PROMPT, ignore_eos=True, timeout_s=0.3)
    assert was_cut_short(mesh)
    with client.stream(PROMPT, ignore_eos=True, n=2) as stream:
        next(stream)
    with pytest.raises(sdk.CallCancelledError):
        list(stream)
    assert was_cut_short(mesh)


async def test_the_async_client_generates_cancels_and_raises_like_the_blocking_one(
    mesh, address, reference
):
    async with sdk.AsyncClient(address) as client:
        answer = await client.generate(PROMPT, max_tokens=6, temperature=0, ignore_eos=True)
        assert ids(answer.tokens) == reference.greedy(PROMPT, 6)
        assert await client.detokenize(await client.tokenize("the fox")) == "the fox"
        assert len(await client.models()) == 1
        with pytest.raises(sdk.InvalidRequestError, match="top_p"):
            await client.generate(PROMPT, top_p=2)
        with pytest.raises(sdk.DeadlineExceededError):
            await client.generate(PROMPT, ignore_eos=True, timeout_s=0.3)
        async with client.stream(PROMPT, ignore_eos=True) as stream:
            await anext(stream)
        with pytest.raises(sdk.CallCancelledError):
            await anext(stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.generate(PROMPT, ignore_eos=True), 0.3)
        assert was_cut_short(mesh)
