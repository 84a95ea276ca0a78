"""What a scripted model writes, as a chat's client reads it through a whole mesh."""

import json
import re

import openai
import pytest

from pdmesh import client as sdk
from tests.support import openapi
from tests.support.processes import Up, events
from tests.support.scripted import END, SCRIPTS, save_scripted_model

CHATS = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}
WAIT = {"type": "function", "function": {"name": "wait"}}
PARIS = ("get_weather", '{"city": "Paris"}')
GREETING = SCRIPTS["default"]


def say(script):
    return [{"role": "user", "content": f"say {script}"}]


def token_id(mesh, text):
    (token,) = mesh.post("/tokenize", prompt=text).json()["tokens"]
    return str(token)


def replies(mesh, messages, **fields):
    """Returns the whole reply, and the chunks of the same reply when streamed."""
    request = {"messages": messages, "temperature": 0, "max_tokens": 99} | fields
    whole = mesh.post(CHATS, **request)
    assert whole.status_code == 200, whole.text
    usage = {"include_usage": True}
    *chunks, end = events(mesh.post(CHATS, **request, stream=True, stream_options=usage))
    assert end is None
    return whole.json(), chunks


def parts_of(choices, key):
    """Joins the choice of a whole reply, or those of a stream, and leaves out what is empty."""
    messages = [choice[key] for choice in choices]
    calls = []
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        name, arguments = (call["function"]["name"], "") if "id" in call else calls.pop()
        calls.append((name, arguments + call["function"]["arguments"]))
    parts = {
        "thought": "".join(message.get("reasoning_content", "") for message in messages),
        "text": "".join(message["content"] or "" for message in messages),
        "calls": calls,
        "reason": choices[-1]["finish_reason"],
    }
    return {name: value for name, value in parts.items() if value}


def answer(mesh, messages, **fields):
    """Returns the answer's parts, which must be the same whole and streamed."""
    whole, chunks = replies(mesh, messages, **fields)
    parts = parts_of(whole["choices"], "message")
    assert parts_of([chunk["choices"][0] for chunk in chunks[:-1]], "delta") == parts
    return parts


@pytest.fixture(scope="module")
def client(scripted_mesh):
    with sdk.Client(scripted_mesh.get("/mesh").json()["grpc"], timeout_s=60) as client:
        yield client


def test_a_stop_string_applies_only_after_the_thought(scripted_mesh):
    assert answer(scripted_mesh, say("thought"), stop=["Task:", " to you"]) == {
        "thought": "Task: greet them.",
        "text": "Good day",
        "reason": "stop",
    }


def test_the_usage_counts_the_reasoning_tokens_of_every_choice(scripted_mesh):
    whole, chunks = replies(scripted_mesh, say("thought"), n=2, return_token_ids=True)
    end_id = int(token_id(scripted_mesh, "</think>"))
    num_tokens = whole["choices"][0]["token_ids"].index(end_id) + 1
    for reply in (whole, chunks[-1]):
        assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2 * num_tokens}


def test_a_call_between_special_tokens_is_split_off_and_its_arguments_stream(scripted_mesh):
    expected = {"text": "Let me look.", "calls": [PARIS], "reason": "tool_calls"}
    assert answer(scripted_mesh, say("weather"), tools=[WEATHER]) == expected
    _, chunks = replies(scripted_mesh, say("weather"), tools=[WEATHER])
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks[:-1]) > 3


def test_a_call_that_begins_within_the_thought_is_a_call(scripted_mesh):
    bias = {token_id(scripted_mesh, "</think>"): -100, token_id(scripted_mesh, "<tool_call>"): 45}
    assert answer(scripted_mesh, say("thought"), tools=[WEATHER], logit_bias=bias) == {
        "thought": "Task: greet them.",
        "calls": [PARIS],
        "reason": "tool_calls",
    }


def test_a_forced_call_that_is_cut_off_is_never_text(scripted_mesh):
    forced = {"tools": [WEATHER], "tool_choice": "required"}
    forced["logit_bias"] = {token_id(scripted_mesh, "<tool_call>"): 45}
    assert answer(scripted_mesh, say("default"), **forced, max_tokens=4) == {"reason": "length"}
    whole, _ = replies(scripted_mesh, say("default"), **forced)
    ((_, all_arguments),) = parts_of(whole["choices"], "message")["calls"]
    max_tokens = whole["usage"]["completion_tokens"] - 8
    later = answer(scripted_mesh, say("default"), **forced, max_tokens=max_tokens)
    ((name, arguments),) = later.pop("calls")
    assert (name, later) == ("get_weather", {"reason": "length"})
    assert 0 < len(arguments) < len(all_arguments)
    assert all_arguments.startswith(arguments)


def test_only_an_allowed_tool_is_called(scripted_mesh):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WAIT]}}
    bias = {token_id(scripted_mesh, "<tool_call>"): 45}
    found = answer(
        scripted_mesh, say("default"), tools=[WEATHER, WAIT], tool_choice=choice, logit_bias=bias
    )
    assert found == {"calls": [("wait", "{}")], "reason": "tool_calls"}


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"stop": ["", "there"]}, "Hello "),
        ({"stop": ["there"], "include_stop_str_in_output": True}, "Hello there"),
        ({"stop": ["Hell"], "min_tokens": 2}, GREETING),
        ({"include_stop_str_in_output": True}, GREETING),
        (
            {"include_stop_str_in_output": True, "skip_special_tokens": False},
            re.escape(GREETING + END),
        ),
        ({"min_tokens": 12}, f"{GREETING}.+"),
        ({"top_p": 0, "temperature": 100}, GREETING),
        ({"reasoning_effort": "low"}, GREETING),
        ({"chat_template_kwargs": {"enable_thinking": False}}, GREETING),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"regex": "Hello [0-9]{3}"}}, "Hello [0-9]{3}"),
        ({"structured_outputs": {"grammar": 'root ::= "a" ("b" | "c")'}}, "a[bc]"),
        ({"structured_outputs": {"json": {"enum": [7]}}}, "7"),
    ],
    ids=str,
)
def test_an_option_shapes_the_text_over_http_and_grpc(scripted_mesh, client, options, pattern):
    text = answer(scripted_mesh, say("default"), **options)["text"]
    assert re.fullmatch(pattern, text)
    assert client.generate(say("default"), **{"temperature": 0} | options).text == text


def test_a_final_message_is_continued(scripted_mesh, client):
    messages = [*say("default"), {"role": "assistant", "content": "<|say result|>"}]
    expected = SCRIPTS["result"]
    assert answer(scripted_mesh, messages, continue_final_message=True)["text"] == expected
    assert client.generate(messages, continue_final_message=True).text == expected


def test_a_reply_that_the_openai_package_dumps_is_taken_back(scripted_mesh, client):
    options = {"api_key": "unused", "max_retries": 0, "base_url": scripted_mesh.url + "/v1"}
    request = {"model": "scripted", "messages": say("weather"), "tools": [WEATHER]}
    with openai.OpenAI(**options) as http, http.chat.completions.stream(**request) as stream:
        reply = stream.get_final_completion().choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "sunny"}
    messages = [*say("weather"), reply.model_dump(warnings=False), result]
    assert answer(scripted_mesh, messages, tools=[WEATHER])["text"] == SCRIPTS["result"]
    tokens = scripted_mesh.post("/tokenize", messages=messages, tools=[WEATHER]).json()["tokens"]
    assert client.tokenize([*say("weather"), reply, result], tools=[WEATHER]) == tokens
    assert PARIS[1] in client.detokenize(tokens)


def test_thoughts_and_calls_validate_against_openais_openapi_document(scripted_mesh):
    components = openapi.openai_components()
    for script, max_tokens in (("thought", 99), ("weather", 99), ("weather", 17)):
        whole, chunks = replies(scripted_mesh, say(script), tools=[WEATHER], max_tokens=max_tokens)
        openapi.validate(components, "CreateChatCompletionResponse", whole)
        for chunk in chunks:
            openapi.validate(components, "CreateChatCompletionStreamResponse", chunk)


NOTE = {
    "type": "object",
    "properties": {
        "size": {"$ref": "#/$defs/Size"},
        "text": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "$defs": {"Size": {"type": "string", "enum": ["3", "4"]}},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parser", "call", "arguments"),
    [
        (
            "hermes",
            '{"name": "note", "arguments": {"text": "</tool_call>"}}',
            {"text": "</tool_call>"},
        ),
        (
            "qwen3_xml",
            "<function=note>\n<parameter=size>\n3\n</parameter>\n"
            "<parameter=text>\nnull\n</parameter>\n</function>",
            {"size": "3", "text": None},
        ),
    ],
    ids=["a quoted marker", "values without quotes"],
)
def test_a_calls_arguments_are_read_as_the_model_meant_them(tmp_path, parser, call, arguments):
    model = save_scripted_model(tmp_path, {"default": f"<tool_call>\n{call}\n</tool_call>"})
    tool = {"type": "function", "function": {"name": "note", "parameters": NOTE}}
    with Up(model, gateway__tool_call_parser=parser) as mesh:
        found = answer(mesh, say("default"), tools=[tool])
    ((name, text),) = found.pop("calls")
    assert (name, json.loads(text), found) == ("note", arguments, {"reason": "tool_calls"})
