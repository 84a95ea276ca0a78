"""Whatever a model writes, its message and its stream are valid, and say the same."""

import json
import pickle
from dataclasses import replace

import orjson
import pytest
from pdmesh.gateway.anthropic import jobs
from pdmesh.gateway.catalog import Catalog

from tests.support.answers import USER, outputs_of, preprocessor_of, save_vocabulary
from tests.support.anthropic_replies import accumulated, comparable, events_of, message_of
from tests.support.scripted import TAGS

TOOL = {"name": "f", "input_schema": {"type": "object"}}
ARGUMENTS = '{"a": [1, "é"], "b": {"c": 123456789012345678901234567890}}'


def call(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def text(words):
    return {"type": "text", "text": words}


def tool_use(arguments):
    return {"type": "tool_use", "name": "f", "input": arguments}


THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "pdmesh"}
BUSY_ANSWER = f"<think>Hm.</think>One.\n{call(ARGUMENTS)}\n{call('{}')}\nTwo."


class Model:
    """Gives the reply to a request that the model answers with given text."""

    def __init__(self, folder):
        self.served = preprocessor_of(save_vocabulary(folder, markers=TAGS))

    def writer(self, served=None, **fields):
        body = {"messages": [USER], "max_tokens": 999, "tools": [TOOL]} | fields
        catalog = Catalog([served or self.served])
        writer = jobs.create(json.dumps(body).encode(), catalog)
        max_tokens = catalog.prepare(writer.request).request.max_tokens
        writer.request = replace(writer.request, max_tokens=max_tokens)
        return writer

    def tokens(self, answer):
        return self.served.tokenizer.encode(answer, add_special_tokens=False)

    def _outputs(self, writer, answer, interval):
        token_ids = self.tokens(answer)[: writer.request.max_tokens]
        is_cut_off = len(token_ids) == writer.request.max_tokens
        return outputs_of(self.served, writer.request, token_ids, is_cut_off, interval)

    def whole(self, answer, **fields):
        writer = pickle.loads(pickle.dumps(self.writer(**fields)))
        return message_of(orjson.dumps(writer.whole(self._outputs(writer, answer, 64))))

    def events(self, answer, **fields):
        writer = self.writer(stream=True, **fields)
        events = [writer.events(output) for output in self._outputs(writer, answer, 1)]
        return events_of(b"".join([*events, writer.closing_events()]).decode())

    def agreed(self, answer, **fields):
        """Returns the whole reply, having checked that the stream adds up to it."""
        whole = comparable(self.whole(answer, **fields))
        assert comparable(accumulated(self.events(answer, **fields))) == whole
        return whole


@pytest.fixture(scope="module")
def says(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("vocabulary"))


@pytest.mark.parametrize(
    ("answer", "content", "stop_reason"),
    [
        ("", [], "end_turn"),
        ("Hello 😀\n", [text("Hello 😀\n")], "end_turn"),
        ("<think>Hm.</think>Hello", [THOUGHT, text("Hello")], "end_turn"),
        (
            BUSY_ANSWER,
            [THOUGHT, text("One."), tool_use(json.loads(ARGUMENTS)), tool_use({}), text("Two.")],
            "tool_use",
        ),
    ],
)
def test_an_answer_is_laid_out_as_blocks_in_its_order(says, answer, content, stop_reason):
    reply = says.agreed(answer)
    assert (reply["content"], reply["stop_reason"]) == (content, stop_reason)


def test_the_stream_and_the_whole_reply_agree_wherever_max_tokens_cuts_the_answer(says):
    for max_tokens in range(1, len(says.tokens(BUSY_ANSWER)) + 1):
        reply = says.agreed(BUSY_ANSWER, max_tokens=max_tokens)
        assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", max_tokens)


def test_a_call_that_is_cut_off_has_the_values_that_were_finished(says):
    answer = call('{"a": 1, "b": "long"}').partition("ng")[0]
    reply = says.agreed(answer, max_tokens=len(says.tokens(answer)))
    assert reply["content"] == [tool_use({"a": 1})]


def pieces_of(events):
    return [event.delta.partial_json for event in events if event.type == "content_block_delta"]


def test_a_calls_arguments_stream_as_they_come(says):
    pieces = pieces_of(says.events(call(ARGUMENTS)))
    assert "".join(pieces) == ARGUMENTS
    assert max(map(len, pieces)) < 5


@pytest.mark.parametrize("arguments", ["{'a': 1}", '{"a": "two\nlines"}', '{"a": NaN}'])
def test_arguments_that_are_not_json_reach_the_client_as_text(says, arguments):
    expected = [tool_use({"INVALID_JSON": arguments})]
    assert comparable(says.whole(call(arguments)))["content"] == expected
    assert "".join(pieces_of(says.events(call(arguments)))) == arguments
    held = TOOL | {"eager_input_streaming": False}
    assert says.agreed(call(arguments), tools=[held])["content"] == expected


def test_arguments_too_deep_to_be_sent_back_reach_the_client_as_text(says):
    arguments = '{"a": ' + "[" * 300 + "]" * 300 + "}"
    assert says.whole(call(arguments)).content[0].input == {"INVALID_JSON": arguments}


def test_a_stop_sequence_is_named_and_does_not_end_a_thought(says):
    reply = says.agreed("<think>Hm.</think>Yes. No", stop_sequences=["never", "."])
    assert reply["content"] == [THOUGHT, text("Yes")]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", ".")


def test_a_call_that_a_stop_sequence_cuts_off_is_not_offered_for_use(says):
    reply = says.agreed(call('{"a": 1, "b": "x;y"}'), stop_sequences=[";"])
    assert (reply["content"], reply["stop_reason"]) == ([tool_use({"a": 1})], "stop_sequence")


def test_an_answer_that_the_context_ends_says_so(says):
    num_prompt_tokens = says.whole("").usage.input_tokens
    served = replace(says.served, served_context_length=num_prompt_tokens + 3)
    reply = says.agreed("zzzzzz", served=served)
    assert reply["content"] == [text("zzz")]
    assert reply["stop_reason"] == "model_context_window_exceeded"


def test_max_tokens_0_gives_no_content(says):
    reply = says.agreed("zzz", max_tokens=0)
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert reply["usage"]["output_tokens"] == 0


def test_an_omitted_thought_is_hidden_and_still_reaches_the_next_turn(says):
    thinking = {"type": "adaptive", "display": "omitted"}
    content = says.agreed("<think>Hm, é.</think>Hello", thinking=thinking)["content"]
    assert content[0]["thinking"] == ""
    writer = says.writer(messages=[USER, {"role": "assistant", "content": content}, USER])
    assert writer.request.chat.messages[1]["reasoning_content"] == "Hm, é."


def test_the_usage_counts_thinking_tokens_and_starts_with_the_input_tokens(says):
    thought = "<think>Hm.</think>"
    usage = says.agreed(thought + "zz")["usage"]
    assert usage["output_tokens_details"] == {"thinking_tokens": len(says.tokens(thought))}
    assert says.events("zz")[0].message.usage.input_tokens == usage["input_tokens"] > 0
