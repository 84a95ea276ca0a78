"""What the Responses API makes of a model's tokens, whole and streamed."""

import json
import pickle
import tracemalloc

import orjson
import pytest
from pdmesh.gateway.catalog import Catalog
from pdmesh.gateway.http.client_api import HttpFailure
from pdmesh.gateway.responses import jobs, replies
from pdmesh.gateway.responses.routes import ResponsesApi

from pdmesh.errors import Code, RequestError
from pdmesh.v1.inference_pb2 import GenerateResponse
from tests.support import openapi
from tests.support.answers import outputs_of, preprocessor_of, save_vocabulary
from tests.support.responses import WEATHER_TOOL, final_response, parse_events, without_ids
from tests.support.scripted import TAGS, WEATHER_CALL

THOUGHT = "<think>\nHm, é.\n</think>\n\n"
ARGUMENTS = '{"city": "Paris"}'
CALL = ("function_call", ARGUMENTS, "completed")
LOGPROBS = {"include": ["message.output_text.logprobs"]}
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Up.", "tools": [WEATHER_TOOL]}
# Each case has the request's fields, what the model says, whether it is cut off, and the items.
CASES = {
    "text": ({}, "Hi 中 there", False, [("message", "Hi 中 there", "completed")]),
    "nothing": ({}, "", False, [("message", "", "completed")]),
    "thought": (
        {},
        f"{THOUGHT}Hi",
        False,
        [("reasoning", "Hm, é.", "completed"), ("message", "Hi", "completed")],
    ),
    "summary and logprobs": (
        {"reasoning": {"summary": "auto"}, "instructions": "Be kind.", "top_logprobs": 1},
        f"{THOUGHT}Hi",
        False,
        [("reasoning", "Hm, é.", "completed"), ("message", "Hi", "completed")],
    ),
    "text around calls": (
        {},
        f"One.\n{WEATHER_CALL}\n{WEATHER_CALL}\nTwo.",
        False,
        [("message", "One.", "completed"), CALL, CALL, ("message", "Two.", "completed")],
    ),
    "one call": ({"parallel_tool_calls": False}, WEATHER_CALL * 2, False, [CALL]),
    "namespace": (
        {"tools": [NAMESPACE]},
        WEATHER_CALL.replace("get_", "sky.get_"),
        False,
        [CALL],
    ),
    "cut text": ({"text": {"format": SCHEMA}}, '{"a', True, [("message", '{"a', "incomplete")]),
    "cut thought": ({}, "<think>Hm", True, [("reasoning", "Hm", "incomplete")]),
    "cut call": (
        {},
        WEATHER_CALL.partition("ris")[0],
        True,
        [("function_call", '{"city": "Pa', "incomplete")],
    ),
    "cut after a call": ({}, f"{WEATHER_CALL}\n<tool_call>", True, [CALL]),
}


@pytest.fixture(scope="module")
def preprocessor(tmp_path_factory):
    return preprocessor_of(save_vocabulary(tmp_path_factory.mktemp("vocabulary"), markers=TAGS))


@pytest.fixture(scope="module")
def components():
    return openapi.openai_components()


def writer_of(preprocessor, **fields):
    body = {"input": "hello", "tools": [WEATHER_TOOL]} | fields
    return jobs.create(orjson.dumps(body), Catalog([preprocessor]))


def answer(preprocessor, fields, said, is_cut_off=False, stream=False, interval=1):
    """Returns the response, or the stream's events. `interval` is the gateway's setting."""
    writer = writer_of(preprocessor, stream=stream, **fields)
    token_ids = preprocessor.tokenizer.encode(said, add_special_tokens=False)
    interval = writer.tokens_per_output or interval
    outputs = outputs_of(preprocessor, writer.request, token_ids, is_cut_off, interval)
    writer = pickle.loads(pickle.dumps(writer))
    if not stream:
        return json.loads(orjson.dumps(writer.whole(outputs)))
    return parse_events(b"".join([*map(writer.events, outputs), writer.closing_events()]))


def outline(item):
    parts = item.get("content", []) + item.get("summary", [])
    text = item.get("arguments", "".join(part["text"] for part in parts))
    return item["type"], text, item["status"]


@pytest.mark.parametrize("case", CASES)
def test_a_whole_reply_and_a_stream_at_any_interval_have_the_same_items(preprocessor, case):
    fields, said, is_cut_off, items = CASES[case]
    whole = answer(preprocessor, fields, said, is_cut_off)
    assert list(map(outline, whole["output"])) == items
    assert whole["status"] == ("incomplete" if is_cut_off else "completed")
    assert whole["incomplete_details"] == ({"reason": "max_output_tokens"} if is_cut_off else None)
    for interval in (1, 2, 7):
        events = answer(preprocessor, fields, said, is_cut_off, stream=True, interval=interval)
        assert without_ids(final_response(events)) == without_ids(whole)


@pytest.mark.parametrize("case", CASES)
def test_replies_and_events_follow_openais_document(preprocessor, components, case):
    fields, said, is_cut_off, _ = CASES[case]
    openapi.validate(components, "Response", answer(preprocessor, fields, said, is_cut_off))
    for event in answer(preprocessor, fields, said, is_cut_off, stream=True, interval=8):
        openapi.validate(components, "ResponseStreamEvent", event)


def test_a_calls_arguments_stream_as_the_model_writes_them(preprocessor):
    events = answer(preprocessor, {}, WEATHER_CALL, stream=True)
    assert (events[2]["item"]["name"], events[2]["item"]["arguments"]) == ("get_weather", "")
    assert len([event for event in events if event["type"].endswith("arguments.delta")]) > 5


def test_a_call_names_its_namespace_apart(preprocessor):
    (call,) = answer(preprocessor, *CASES["namespace"][:2])["output"]
    assert (call["namespace"], call["name"]) == ("sky", "get_weather")


@pytest.mark.parametrize(("summary", "key"), [(None, "content"), ("detailed", "summary")])
def test_a_thought_is_the_summary_if_the_client_asks_for_one(preprocessor, summary, key):
    thought = answer(preprocessor, {"reasoning": {"summary": summary}}, THOUGHT)["output"][0]
    assert [part["text"] for part in thought[key]] == ["Hm, é."]


def test_the_usage_counts_the_thought_with_its_markers(preprocessor):
    usage = answer(preprocessor, {}, f"{THOUGHT}Hi")["usage"]
    thought = preprocessor.tokenizer.encode(THOUGHT.strip(), add_special_tokens=False)
    assert usage["output_tokens_details"] == {"reasoning_tokens": len(thought)}
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


def test_a_message_has_the_logprobs_of_just_its_own_tokens(preprocessor):
    said = f"{THOUGHT}中 and é.{WEATHER_CALL}Done"
    _, first, _, second = answer(preprocessor, LOGPROBS, said)["output"]
    for message, text in [(first, "中 and é."), (second, "Done")]:
        entries = message["content"][0]["logprobs"]
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text


def test_a_reply_repeats_the_request_and_says_that_nothing_was_stored(preprocessor):
    fields = {"instructions": "Be kind.", "metadata": {"a": "b"}, "top_p": 0.5}
    fields |= {"max_output_tokens": 9, "tool_choice": "none", "parallel_tool_calls": False}
    reply = answer(preprocessor, fields | {"store": True}, "Hi")
    assert {name: reply[name] for name in fields} == fields
    assert reply["tools"] == [WEATHER_TOOL | {"description": None, "strict": False}]
    assert reply["store"] is False


def test_a_failed_stream_ends_with_an_error_and_the_response_so_far(preprocessor, components):
    writer = writer_of(preprocessor, stream=True)
    begun = writer.events(GenerateResponse(text="Hel"))
    failure = HttpFailure.of(RequestError(Code.UNAVAILABLE, "no worker is left"))
    events = parse_events(begun + ResponsesApi(None).failure_events(failure, writer))
    *_, error, failed = events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (error["type"], error["code"]) == ("error", "unavailable")
    assert failed["response"]["error"] == {"code": "server_error", "message": "no worker is left"}
    assert list(map(outline, failed["response"]["output"])) == [("message", "Hel", "incomplete")]
    openapi.validate(components, "ResponseErrorEvent", error)
    openapi.validate(components, "ResponseFailedEvent", failed)


def test_a_token_copies_nothing_that_the_writer_keeps_and_all_of_that_is_counted(preprocessor):
    writer = writer_of(preprocessor, stream=True, instructions="a" * 500_000)
    writer.events(GenerateResponse(text="b" * 500_000))
    writer.events(GenerateResponse(text="c"))  # This gives the text's buffer room to grow.
    tracemalloc.start()
    try:
        writer.events(GenerateResponse(text="d"))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50_000
    ending = writer.events(GenerateResponse(finish_reason="FINISH_REASON_STOP"))
    assert writer.num_kept_bytes > len(ending + writer.closing_events()) > 2_500_000


def test_a_stream_keeps_only_so_many_logprobs(preprocessor, monkeypatch):
    monkeypatch.setattr(replies, "MAX_STREAM_LOGPROBS", 10)
    with pytest.raises(RequestError, match="top_logprobs: a stream may have at most 10"):
        answer(preprocessor, {"top_logprobs": 4}, "a b c d e", stream=True)
