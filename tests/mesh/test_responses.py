"""The Responses API on a whole mesh, mostly through the openai package."""

import json
from uuid import uuid4

import openai
import pydantic
import pytest
import requests

from tests.support import openapi
from tests.support.processes import PATIENCE_S, eventually
from tests.support.responses import WEATHER_TOOL, final_response, streamed_events, without_ids
from tests.support.scripted import SCRIPTS

PATH = "/v1/responses"


class Lamp(pydantic.BaseModel):
    on: bool


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def responses(scripted_mesh):
    with openai.OpenAI(base_url=f"{scripted_mesh.url}/v1", api_key="-", max_retries=0) as client:
        yield client.responses


@pytest.fixture(params=["whole", "streamed"])
def ask(request, responses):
    def streamed(**fields):
        with responses.stream(model="scripted", **fields) as stream:
            return stream.get_final_response()

    def whole(**fields):
        send = responses.parse if "text_format" in fields else responses.create
        return send(model="scripted", **fields)

    return whole if request.param == "whole" else streamed


def test_the_openai_package_gets_a_thought_and_an_answer(ask):
    response = ask(input="say thought")
    assert response.output[0].content[0].text == "Task: greet them."
    assert response.output_text == "Good day to you."
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_the_openai_package_finishes_a_tool_loop_by_sending_the_output_back(ask):
    items = [{"role": "user", "content": "say weather"}]
    first = ask(input=items, tools=[WEATHER_TOOL])
    call = first.output[-1]
    assert first.output_text == "Let me look."
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    second = ask(input=[*items, *first.output, result], tools=[WEATHER_TOOL])
    assert second.output_text == SCRIPTS["result"]
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_the_openai_package_parses_structured_output(ask):
    assert ask(input="say lamp", text_format=Lamp).output_parsed == Lamp(on=True)


def test_a_schema_holds_a_model_that_would_say_something_else(ask):
    assert isinstance(ask(input="hello", text_format=Lamp).output_parsed, Lamp)


def test_the_openai_package_parses_a_forced_call_of_a_strict_tool(responses):
    tools = [openai.pydantic_function_tool(Place, name="get_weather")]
    choice = {"type": "function", "name": "get_weather"}
    response = responses.parse(model="scripted", input="hello", tools=tools, tool_choice=choice)
    assert isinstance(response.output[-1].parsed_arguments, Place)
    assert not response.output_text


def test_input_tokens_are_counted_as_the_response_counts_them(responses):
    fields = {"model": "scripted", "input": "hi", "instructions": "Be.", "tools": [WEATHER_TOOL]}
    counted = responses.input_tokens.count(**fields).input_tokens
    assert counted == responses.create(**fields).usage.input_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"input": "say weather", "tools": [WEATHER_TOOL], "instructions": "a" * 3000},
        {"input": "say thought", "top_logprobs": 2, "reasoning": {"summary": "auto"}},
        {"input": "say story", "max_output_tokens": 70},
    ],
    ids=["call", "logprobs", "cut off"],
)
def test_a_stream_builds_the_whole_reply_and_both_follow_openais_document(scripted_mesh, fields):
    whole = scripted_mesh.post(PATH, cache_salt=uuid4().hex, **fields).json()
    events = list(streamed_events(scripted_mesh, cache_salt=uuid4().hex, **fields))
    assert without_ids(final_response(events)) == without_ids(whole)
    components = openapi.openai_components()
    openapi.validate(components, "Response", whole)
    for event in {event["type"]: event for event in events}.values():
        openapi.validate(components, "ResponseStreamEvent", event)


def test_logprobs_come_with_the_likeliest_tokens(responses):
    response = responses.create(model="scripted", input="say thought", top_logprobs=2)
    entries = response.output[-1].content[0].logprobs
    assert "".join(entry.token for entry in entries).strip() == "Good day to you."
    for entry in entries:
        likeliest, second = entry.top_logprobs
        assert (entry.token, entry.logprob) == (likeliest.token, likeliest.logprob)
        assert second.logprob < entry.logprob


def test_what_would_need_storage_is_refused_with_what_to_do_instead(responses):
    with pytest.raises(openai.BadRequestError, match="send the whole conversation"):
        responses.create(model="scripted", input="hi", previous_response_id="resp_1", stream=True)
    for use in (responses.retrieve, responses.delete, responses.cancel, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            use("resp_1")


def test_a_response_is_traced_through_every_process(mesh, collector):
    trace = "17" * 16
    headers = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    body = {"input": "hello", "max_output_tokens": 3, "ignore_eos": True}
    reply = requests.post(mesh.url + PATH, json=body, headers=headers, timeout=PATIENCE_S)
    assert reply.headers["x-trace-id"] == trace

    def spans():
        found = {span.name: span for span in collector.spans if span.trace == trace}
        return found.keys() >= {f"POST {PATH}", "prefill.chunk", "decode.tokens"} and found

    root = eventually(spans, "the spans")[f"POST {PATH}"].attributes
    assert root["gen_ai.response.id"] == reply.json()["id"] == reply.headers["x-request-id"]
    assert root["gen_ai.usage.output_tokens"] == 3
