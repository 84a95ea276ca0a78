"""What a model writes reaches a client of a whole mesh as the model meant it, streamed or not."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from pdmesh.client import Client
from tests.support.processes import Up
from tests.support.scripted import SCRIPTS, TAGS, save_scripted_model

PROPERTIES = {
    "city": {"type": "string"},
    "level": {"$ref": "#/$defs/Level"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Level": {"enum": ["3", "4"]}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
HARD_SCRIPTS = {
    "early": '<think>Soon.<tool_call>{"name": "get_weather", "arguments": {}}</tool_call></think>',
    "quote": '<tool_call>{"name":"get_weather","arguments":{"city":"</tool_call>"}}</tool_call>',
    "tags": "<tool_call>\n<function=get_weather>\n<parameter=level>\n3\n</parameter>\n"
    "<parameter=note>\nnull\n</parameter>\n</function>\n</tool_call>",
}


def serve(folder, **settings):
    with Up(folder, workers__served_model_name="m", **settings) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def spelled(tmp_path_factory):
    folder = save_scripted_model(tmp_path_factory.mktemp("m"), SCRIPTS | HARD_SCRIPTS)
    yield from serve(folder, gateway__reasoning_parser="auto")


@pytest.fixture(scope="module")
def special(tmp_path_factory):
    yield from serve(save_scripted_model(tmp_path_factory.mktemp("m"), special_tokens=TAGS))


def answer(mesh, script, **options):
    """Returns the reasoning, content, calls and finish reason, which a stream must agree with."""
    client = openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="none")
    messages = [{"role": "user", "content": f"say {script}"}]
    request = {"model": "m", "messages": messages, "temperature": 0} | options
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    found = []
    for reply in (client.chat.completions.create(**request), state.current_completion_snapshot):
        (choice,) = reply.choices
        message = choice.message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or []]
        reasoning = getattr(message, "reasoning_content", "")
        found.append((reasoning, message.content or "", calls, choice.finish_reason))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("vocabulary", ["spelled", "special"])
def test_reasoning_and_calls_are_split_off_in_the_checkpoints_formats(request, vocabulary):
    mesh = request.getfixturevalue(vocabulary)
    expected = ("Task: greet them.", "Good day to you.", [], "stop")
    assert answer(mesh, "thought", stop=["Task:"]) == expected
    call = ("get_weather", '{"city": "Paris"}')
    assert answer(mesh, "weather", tools=TOOLS) == ("", "Let me look.", [call], "tool_calls")


@pytest.mark.parametrize(
    ("script", "reasoning", "arguments"),
    [
        ("early", "Soon.", {}),
        ("quote", "", {"city": "</tool_call>"}),
        ("tags", "", {"level": "3", "note": None}),
    ],
)
def test_an_awkward_call_is_one_call(spelled, script, reasoning, arguments):
    thought, content, ((_, text),), reason = answer(spelled, script, tools=TOOLS)
    assert (thought, content, json.loads(text), reason) == (reasoning, "", arguments, "tool_calls")


@pytest.mark.parametrize("max_tokens", [3, 14, 40])
def test_a_forced_call_that_is_cut_off_is_no_content(special, max_tokens):
    required = SCHEMA | {"required": ["city", "level"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": required}}]
    options = {"tools": tools, "tool_choice": "required", "max_tokens": max_tokens}
    _, content, _, reason = answer(special, "default", **options)
    assert (content, reason) == ("", "length")


def test_a_grpc_stream_has_a_calls_pieces_and_then_the_whole_call(special):
    tools = [{"name": "get_weather", "parameters": SCHEMA}]
    with Client(special.get("/mesh").json()["grpc"]) as client:
        pieces = list(client.stream([{"role": "user", "content": "say weather"}], tools=tools))
    deltas = [delta for piece in pieces for delta in piece.tool_call_deltas]
    (call,) = [call for piece in pieces for call in piece.tool_calls]
    assert len(deltas) > 2
    assert (deltas[0].id, deltas[0].name) == (call.id, "get_weather")
    assert "".join(delta.arguments for delta in deltas) == call.arguments == '{"city": "Paris"}'
