"""The `anthropic` package against a whole mesh, with only its URL changed."""

from uuid import uuid4

import anthropic
import pytest
from pydantic import BaseModel

from tests.support.anthropic_replies import accumulated, comparable, events_of, message_of
from tests.support.processes import eventually
from tests.support.scripted import SCRIPTS

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "get_weather", "description": "Gives the weather.", "input_schema": CITY}]


def asking(words, **fields):
    return {"model": "scripted", "messages": [{"role": "user", "content": words}], **fields}


@pytest.fixture
def client(scripted_mesh):
    with anthropic.Anthropic(base_url=scripted_mesh.url, api_key="none") as client:
        yield client


@pytest.mark.parametrize(
    ("body", "kinds", "stop_reason"),
    [
        (asking("hi", system="Be brief."), ["text"], "end_turn"),
        (asking("say thought", stop_sequences=["Task:"]), ["thinking", "text"], "end_turn"),
        (asking("hi", stop_sequences=[" and"]), ["text"], "stop_sequence"),
        (asking("say story", max_tokens=5), ["text"], "max_tokens"),
        (asking("say weather", tools=TOOLS), ["text", "tool_use"], "tool_use"),
        (
            asking("say weather", tools=[TOOLS[0] | {"strict": True}]),
            ["text", "tool_use"],
            "tool_use",
        ),
        (
            asking("say thought", tools=TOOLS, tool_choice={"type": "any"}),
            ["thinking", "tool_use"],
            "tool_use",
        ),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(scripted_mesh, body, kinds, stop_reason):
    # This `max_tokens` is Claude Code's, and is more than the context.
    body = {"max_tokens": 32000, "temperature": 0} | body
    whole = message_of(scripted_mesh.post("/v1/messages", **body, cache_salt=uuid4().hex).text)
    stream = scripted_mesh.post("/v1/messages", **body, stream=True, cache_salt=uuid4().hex)
    assert comparable(accumulated(events_of(stream.content.decode()))) == comparable(whole)
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, stop_reason)


def test_the_package_streams_text(client):
    with client.messages.stream(**asking("say story"), max_tokens=4096) as stream:
        pieces = list(stream.text_stream)
    assert "".join(pieces) == SCRIPTS["story"]
    assert len(pieces) > 100


def test_the_package_parses_a_structured_answer(client):
    class Lamp(BaseModel):
        on: bool

    message = client.messages.parse(**asking("say lamp"), max_tokens=4096, output_format=Lamp)
    assert message.parsed_output == Lamp(on=True)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_packages_tool_runner_finishes_a_tool_loop(client, is_streamed):
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Gives the weather."""
        cities.append(city)
        return "sunny"

    body = asking("say weather", max_tokens=4096, tools=[get_weather], stream=is_streamed)
    last = client.beta.messages.tool_runner(**body).until_done()
    assert (cities, last.content[0].text) == (["Paris"], SCRIPTS["result"])


def test_a_reply_with_a_thought_can_be_sent_back_as_it_came(client):
    body = asking("say thought", thinking={"type": "enabled", "budget_tokens": 1024})
    first = client.messages.create(**body, max_tokens=4096)
    assert first.content[0].thinking == "Task: greet them."
    body["messages"] += [first.to_param(), {"role": "user", "content": "hi"}]
    assert client.messages.create(**body, max_tokens=4096).content[0].text == SCRIPTS["default"]


def test_the_counted_tokens_are_the_usages_input_and_cache_reads(client):
    body = asking("count these " * 9, system="Be brief.", tools=TOOLS)
    counted = client.messages.count_tokens(**body).input_tokens
    client.messages.create(**body, max_tokens=0)
    with client.messages.stream(**body, max_tokens=9) as stream:
        first = next(iter(stream)).message.usage.model_copy()
        last = stream.get_final_message().usage
    for usage in (first, last):
        assert usage.cache_read_input_tokens > counted / 2
        assert usage.input_tokens + usage.cache_read_input_tokens == counted


def test_a_message_is_traced_through_the_workers(mesh, collector):
    with anthropic.Anthropic(base_url=mesh.url, api_key="none") as client:
        response = client.messages.with_raw_response.create(
            **asking("hi", model="tiny"), max_tokens=3
        )
        message = response.parse()

    def spans():
        trace = response.headers["x-trace-id"]
        by_name = {span.name: span for span in collector.spans if span.trace == trace}
        return by_name.keys() >= {"POST /v1/messages", "prefill.chunk"} and by_name

    attributes = eventually(spans, "the spans", timeout_s=20)["POST /v1/messages"].attributes
    assert attributes["gen_ai.response.id"] == message.id
    assert attributes["gen_ai.usage.output_tokens"] == message.usage.output_tokens
