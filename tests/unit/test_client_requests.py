"""pdmesh.client makes the same request of OpenAI's shapes as of its own."""

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionMessage

from pdmesh.client import InvalidRequestError
from pdmesh.client.requests import generate_request, tokenize_request
from pdmesh.v1 import inference_pb2 as pb

USER = {"role": "user", "content": "hello"}
SCHEMA = {"type": "object"}
TOOL = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
NAMED = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


class Lamp(pydantic.BaseModel):
    on: bool


def request(messages=(USER,), **options):
    return generate_request([messages], 1, options)


@pytest.mark.parametrize(
    ("openais", "own"),
    [
        ({"tools": [{"type": "function", "function": TOOL}]}, {"tools": [TOOL]}),
        ({"tools": [{"type": "function", **TOOL}]}, {"tools": [TOOL]}),
        ({"tool_choice": NAMED}, {"tool_choice": "f"}),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [NAMED]},
                }
            },
            {"tool_choice": "required", "allowed_tools": ["f"]},
        ),
        ({"parallel_tool_calls": False}, {"single_tool_call": True}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": SCHEMA}),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": SCHEMA, "strict": True},
                }
            },
            {"json_schema": SCHEMA, "strict_schema": True},
        ),
        ({"logit_bias": {"7": 1}}, {"logit_bias": {7: 1}}),
    ],
)
def test_an_option_in_openais_shape_means_the_same(openais, own):
    assert request(**openais) == request(**own) != request()


def test_the_openai_packages_own_tools_and_replies_are_taken():
    (tool,) = request(tools=[openai.pydantic_function_tool(Lamp)]).tools
    assert (tool.name, tool.strict, '"on"' in tool.parameters) == ("Lamp", True, True)
    reply = ChatCompletionMessage(role="assistant", tool_calls=[CALL], reasoning_content="Hm.")
    call = {"id": "1", "name": "f", "arguments": '{"a": 1}'}
    expected = pb.ChatMessage(role="assistant", reasoning="Hm.", tool_calls=[call])
    own = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [pb.ToolCall(**call)]}
    for message in (reply, reply.model_dump(), own, own | {"tool_calls": [call]}, expected):
        assert request([USER, message]).messages[1] == expected


def test_text_parts_are_joined_for_generating_and_for_tokenizing():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b", "cache_control": {}}]
    messages = [{"role": "user", "content": parts}]
    assert request(messages).messages[0].content == "a\nb"
    assert tokenize_request(messages, {}).messages[0].content == "a\nb"


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"messages": USER}, "messages"),
        ({"messages": [USER, "hello"]}, "messages[1]"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "contnt": "a"}]}, "messages[0]"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"tools": TOOL}, "tools"),
        ({"tools": [len]}, "tools[0]"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"response_format": Lamp}, "response_format"),
        ({"response_format": {"type": "json"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "response_format"),
        ({"structured_outputs": {"regx": "a"}}, "structured_outputs"),
        ({"structured_outputs": {"choice": "yes"}}, "structured_outputs"),
        ({"temperature": "hot"}, "temperature"),
    ],
)
def test_a_wrong_shape_gets_an_error_that_names_its_place(arguments, field):
    with pytest.raises(InvalidRequestError) as raised:
        request(**arguments)
    assert raised.value.field == field
    assert str(raised.value).startswith(f"{field}: ")
