"""How a body of the Responses API becomes the gateway's one request, or is refused."""

import orjson
import pytest
from pdmesh.gateway.catalog import Catalog
from pdmesh.gateway.http.client_api import HttpFailure
from pdmesh.gateway.openai import jobs as chat_jobs
from pdmesh.gateway.request import JsonSchema
from pdmesh.gateway.responses import jobs
from pdmesh.gateway.responses.requests import ResponsesBody
from pdmesh.gateway.responses.routes import ResponsesApi
from pdmesh.gateway.sampling_defaults import SamplingDefaults

from pdmesh.errors import RequestError
from tests.support.answers import preprocessor_of, save_vocabulary
from tests.support.responses import WEATHER_TOOL

USER = {"role": "user", "content": "hello"}
CLOCK_TOOL = {"type": "function", "name": "get_time"}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Up.", "tools": [CLOCK_TOOL]}


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    return Catalog([preprocessor_of(save_vocabulary(tmp_path_factory.mktemp("vocabulary")))])


def request_of(defaults=None, **fields):
    body = ResponsesBody.parse(orjson.dumps({"input": "hello", "seed": 1} | fields))
    return body.to_request(SamplingDefaults(defaults or {}))


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def thought(text):
    return {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [],
        "content": parts("reasoning_text", text),
    }


def call(call_id, **fields):
    item = {"type": "function_call", "id": "fc_1", "status": "completed", "call_id": call_id}
    return item | {"name": "get_weather", "arguments": '{"city": "Paris"}'} | fields


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def test_a_replayed_conversation_has_the_messages_of_the_same_chat_completion(catalog):
    said = {"type": "message", "id": "msg_1", "status": "completed", "phase": None}
    items = [
        {"role": "developer", "content": parts("input_text", "Be brief.")},
        {"type": "message", "role": "user", "content": parts("input_text", "Rain?", "Sun?")},
        thought("Look it up."),
        said | {"role": "assistant", "content": parts("output_text", "One moment.")},
        call("a"),
        call("b", parsed_arguments=None, namespace=None),
        result("a", "dry"),
        result("b", parts("input_text", "sunny")),
        {"type": "reasoning", "summary": parts("summary_text", "Tell them."), "content": None},
        {"role": "assistant", "content": "Sun."},
        USER,
    ]
    function = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    calls = [{"id": call_id, "function": function} for call_id in "ab"]
    turn = {"content": "One moment.", "reasoning_content": "Look it up.", "tool_calls": calls}
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts("text", "Rain?", "Sun?")},
        {"role": "assistant"} | turn,
        {"role": "tool", "tool_call_id": "a", "content": "dry"},
        {"role": "tool", "tool_call_id": "b", "content": "sunny"},
        {"role": "assistant", "content": "Sun.", "reasoning_content": "Tell them."},
        USER,
    ]
    expected = chat_jobs.chat(orjson.dumps({"messages": messages}), catalog).request.chat
    assert request_of(input=items, instructions="Be kind.").chat.messages == expected.messages


def test_a_thought_that_is_only_encrypted_makes_no_empty_turn():
    encrypted = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
    assert request_of(input=[USER, encrypted, USER]).chat.messages == [USER, USER]


@pytest.mark.parametrize(("context", "kept"), [("auto", ["old", "new"]), ("current_turn", ["new"])])
def test_the_reasoning_context_chooses_the_thoughts_that_the_template_gets(context, kept):
    items = [USER, thought("old"), call("a"), result("a", ""), USER, thought("new"), call("b")]
    messages = request_of(input=items, reasoning={"context": context}).chat.messages
    assert [each["reasoning_content"] for each in messages if "reasoning_content" in each] == kept


def test_only_a_tool_that_says_so_is_strict():
    tools = [
        WEATHER_TOOL,
        CLOCK_TOOL | {"strict": True},
        CLOCK_TOOL | {"name": "f", "strict": None},
    ]
    offered = request_of(tools=tools).tools.offered
    assert [tool.is_strict for tool in offered] == [False, True, False]


def test_the_model_sees_a_namespace_in_its_tools_and_in_earlier_calls():
    chat = request_of(tools=[NAMESPACE], input=[call("a", namespace="sky", name="get_time")]).chat
    (tool,) = chat.tools.offered
    assert (tool.name, tool.description) == ("sky.get_time", "Up.")
    assert chat.messages[0]["tool_calls"][0]["function"]["name"] == "sky.get_time"


@pytest.mark.parametrize(
    ("choice", "names", "is_forced"),
    [
        ("auto", ["get_weather", "get_time"], False),
        ("none", [], False),
        ("required", ["get_weather", "get_time"], True),
        (CLOCK_TOOL, ["get_time"], True),
        ({"type": "allowed_tools", "mode": "auto", "tools": [CLOCK_TOOL]}, ["get_time"], False),
        ({"type": "allowed_tools", "mode": "required", "tools": [CLOCK_TOOL]}, ["get_time"], True),
    ],
)
def test_tool_choice_says_which_tools_may_or_must_be_called(choice, names, is_forced):
    tools = request_of(tools=[WEATHER_TOOL, CLOCK_TOOL], tool_choice=choice).tools
    assert ([tool.name for tool in tools.callable], tools.is_forced) == (names, is_forced)


@pytest.mark.parametrize(
    ("form", "constraint"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object"}, JsonSchema({"type": "object"})),
        ({"type": "json_schema", "name": "a", "schema": {}, "strict": True}, JsonSchema({}, True)),
    ],
)
def test_the_text_format_is_the_constraint(form, constraint):
    assert request_of(text={"format": form}).constraint == constraint


def test_the_checkpoints_defaults_fill_in_only_what_the_request_leaves_out():
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.9}
    sampling = request_of(defaults, top_k=-1, top_p=0.5, temperature=None).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 0, 0.5)


def test_the_fields_beyond_openais_mean_what_they_do_in_a_chat_completion(catalog):
    fields = {"seed": 3, "top_k": 4, "min_p": 0.1, "repetition_penalty": 1.1, "stop": "x"}
    fields |= {"presence_penalty": 0.2, "frequency_penalty": 0.3, "logit_bias": {"5": 1}}
    fields |= {"stop_token_ids": [7], "ignore_eos": True, "cache_salt": "s", "priority": -2}
    fields |= {"temperature": 0.7, "chat_template_kwargs": {"enable_thinking": False}}
    chat = chat_jobs.chat(orjson.dumps({"messages": [USER]} | fields), catalog).request
    request = request_of(**fields)
    same = ["sampling", "has_own_seed", "stop", "stop_token_ids", "ignore_eos", "cache_salt"]
    for name in [*same, "priority"]:
        assert getattr(request, name) == getattr(chat, name), name
    assert request.chat.template_options == chat.chat.template_options


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True, "user": "u", "safety_identifier": "s", "service_tier": "flex"},
        {"store": False, "include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}},
        {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "max_tool_calls": 3},
        {"previous_response_id": None, "conversation": None, "prompt": None, "background": False},
        {"truncation": "disabled", "context_management": [], "top_logprobs": 0, "include": []},
        {"text": {"verbosity": "low"}, "reasoning": {"effort": None, "summary": "auto"}},
        {"text": {"format": None}, "reasoning": None, "tools": [], "instructions": ""},
        {"stream_options": {"include_obfuscation": False, "include_usage": True}, "stop": [""]},
        {"request_id": "r", "enable_response_messages": False, "include_reasoning": True},
    ],
)
def test_fields_that_cannot_change_the_answer_are_accepted_and_change_nothing(fields):
    assert vars(request_of(**fields)) | {"id": ""} == vars(request_of()) | {"id": ""}


IMAGE = [{"type": "input_image", "image_url": "data:,"}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "nothing is stored"),
        ({"background": True}, "background", "set stream"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "as instructions"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "shorten"),
        ({"truncation": "auto"}, "truncation", "shorten"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "the item itself"),
        ({"input": [USER, {"id": "a"}]}, "input[1]", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "function_call_output"),
        ({"input": [USER | {"content": IMAGE}]}, "input[0].content", "input_image"),
        ({"input": [result("a", [{"type": "input_file"}])]}, "input[0].output", "input_file"),
        ({"input": [USER | {"content": ["a"]}]}, "input[0].content", "with a type"),
        ({"input": [USER | {"content": parts("input_text", 1)}]}, "input[0].content", "string"),
        ({"input": [USER | {"tool_calls": [{}]}]}, "input[0].tool_calls", "function_call"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": 3}, "input", "a string or a list"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function", "not nested"),
        ({"tools": [NAMESPACE | {"tools": [NAMESPACE]}]}, "tools[0].tools[0].type", "namespace"),
        ({"tools": [CLOCK_TOOL] * 129}, "tools", "128"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "allowed_tools"),
        ({"tool_choice": CLOCK_TOOL}, "tool_choice", "not in tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort", "medium"),
        ({"reasoning": {"efort": "low"}}, "reasoning.efort", "not supported"),
        ({"include": ["everything"]}, "include[0]", "logprobs"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"reasoning_effort": "low"}, "reasoning.effort", "in place of reasoning_effort"),
        ({"n": 2}, "n", "1"),
        ({"top_logprobs": 1, "stream_interval": 4}, "stream_interval", "logprobs"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "token id"),
        ({"messages": [USER]}, "input", "/v1/chat/completions"),
        ({"metadata": {"a": "b" * (2 << 20)}}, "metadata", "2 MiB"),
        ({"input": "a " * 100_000}, "input", "maximum context length"),
    ],
)
def test_a_refusal_names_the_field_as_this_api_does(catalog, fields, param, words):
    with pytest.raises(RequestError) as raised:
        catalog.prepare(jobs.create(orjson.dumps({"input": "hello"} | fields), catalog).request)
    error = ResponsesApi(None).error_body(HttpFailure.of(raised.value))["error"]
    assert error["param"] == param
    assert error["message"].startswith(f"{param}: ")
    assert words in error["message"]
