"""Reasoning, content and tool calls are read as the model meant them, however it is cut."""

import functools
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.blocks import BlockSplitter
from pdmesh.gateway.request import Chat, Request, Tool, Tools, reason_name
from pdmesh.gateway.text.answer_parts import AnswerParts
from pdmesh.gateway.text.markers import Markers
from pdmesh.gateway.text.output_parser import OutputParser
from pdmesh.gateway.text.parsers.model_format import CALL_FORMATS

from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.inference_pb2 import GenerateResponse
from tests.support import tiny
from tests.support.answers import (
    USER,
    Parts,
    chat_request,
    outputs_of,
    parts_of,
    preprocessor_of,
    save_vocabulary,
)

SCHEMA = {
    "type": "object",
    "$defs": {"Level": {"enum": ["3", "high"]}, "Loop": {"$ref": "#/$defs/Loop"}},
    "properties": {
        "n": {"type": "integer"},
        "code": {"type": "string"},
        "on": {"type": "boolean"},
        "level": {"$ref": "#/$defs/Level"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "loop": {"$ref": "#/$defs/Loop"},
    },
}
TOOL = Tool("f", "Does it.", SCHEMA)
AUTO = Tools([TOOL])
BARE = '{"name": "f", "arguments": {"n": 1}}'
CALL = f"<tool_call>\n{BARE}\n</tool_call>"
ONE = ("f", {"n": 1})
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
VOCABULARIES = {"spelled": ((), False), "added": (TAGS, False), "special": (TAGS, True)}


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    @functools.cache
    def make(markers=(), is_special=True, ending="", **parsers):
        folder = tmp_path_factory.mktemp("vocabulary")
        save_vocabulary(folder, tiny.TEMPLATE + ending, markers, is_special)
        return preprocessor_of(folder, **{"reasoning_parser": "qwen3"} | parsers)

    return make


def read(model, request, text, **options):
    return parts_of(outputs_of(model, request, model.tokenizer.encode(text), **options))


def call_with(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def tagged(**values):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def only_call(**arguments):
    return Parts(calls=(("f", arguments),))


ANSWERS = {
    "thought": ("<think>\nhm, a <b\n</think>\n\nYes. ", Parts("hm, a <b", "Yes. ")),
    "no thought": (" <thinker> no", Parts(text=" <thinker> no")),
    "half a marker": ("1 <tool_c", Parts(text="1 <tool_c")),
    "calls": (f"See.\n{CALL}\n{CALL}\n", Parts("", "See.", (ONE, ONE))),
    "text after a call": (f"{CALL}\nDone.", Parts("", "Done.", (ONE,))),
    "list": (f"<tool_call>[{BARE},\n{BARE}\n]</tool_call>", Parts(calls=(ONE, ONE))),
    "no closer": (f"<tool_call>{BARE}", Parts(calls=(ONE,))),
    "name last": ('<tool_call>{"arguments": {"n": 1}, "name": "f"}', Parts(calls=(ONE,))),
    "extra key": (call_with('{"n": 1}, "id": "}"'), Parts(calls=(ONE,))),
    "no arguments": ('<tool_call>{"name": "f"}</tool_call>', only_call()),
    "null arguments": (call_with("null"), only_call()),
    "arguments in a string": (call_with(r'"{\"n\": 1}"'), Parts(calls=(ONE,))),
    "quoted closer": (call_with('{"code": "</tool_call>"}'), only_call(code="</tool_call>")),
    "escapes": (call_with(r'{"code": "\\\"}é"}'), only_call(code='\\"}é')),
    "bad arguments": (call_with('{"n": [1'), Parts(calls=(("f", '{"n": [1}\n'),))),
    "call in an open thought": (f"<think>So:\n{CALL}", Parts("So:", "", (ONE,))),
    "call before the thought ends": (f"<think>So {CALL}\n</think>", Parts("So", "", (ONE,))),
    "tags": (tagged(n=12, code=12, on=True), only_call(n=12, code="12", on=True)),
    "reference to strings": (tagged(level=3), only_call(level="3")),
    "optional string": (tagged(note="null", code="null"), only_call(note=None, code="null")),
    "nearly null": (tagged(note="nulls"), only_call(note="nulls")),
    "union": (tagged(either=7, loop="[1]", x="a"), only_call(either=7, loop=[1], x="a")),
    "string of a union": (tagged(either="true"), only_call(either="true")),
    "lines": (tagged(code='\n"a"\n'), only_call(code='\n"a"\n')),
    "empty string": (tagged(code=""), only_call(code="")),
    "quoted tags": (
        tagged(code="a</parameter> </tool_call>".replace(" ", " b")),
        only_call(code="a</parameter> b</tool_call>"),
    ),
    "tags without lines": (tagged(n=1).replace("\n", ""), Parts(calls=(ONE,))),
}


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_is_split_alike_whatever_tokens_its_markers_have(model_with, vocabulary, name):
    text, expected = ANSWERS[name]
    model = model_with(*VOCABULARIES[vocabulary])
    assert read(model, chat_request(AUTO), text) == expected
    assert read(model, chat_request(AUTO), text, interval=64) == expected


@pytest.mark.parametrize(
    "text",
    ["a <tool_call>{</tool_call> b", CALL.replace('"f"', '"g"'), "Use <tool_call> tags.\n"],
    ids=["no JSON", "unknown tool", "mention"],
)
def test_what_turns_out_to_be_no_call_is_content(model_with, text):
    assert read(model_with(), chat_request(AUTO), text) == Parts(text=text)


@pytest.mark.parametrize(
    ("thought", "answer"),
    [(CALL, CALL), (f"{CALL} or not", CALL), ("Use <tool_call> tags", f"See. {CALL}")],
)
def test_a_call_that_a_thought_only_drafts_stays_reasoning(model_with, thought, answer):
    parts = read(model_with(), chat_request(AUTO), f"<think>{thought}</think>\n{answer}")
    assert (parts.reasoning, parts.calls) == (thought, (ONE,))


def test_text_that_spells_a_marker_with_a_token_of_its_own_is_only_text(model_with):
    model = model_with(TAGS)
    spelled = model_with().tokenizer.encode
    token_ids = [*model.tokenizer.encode("<think>"), *spelled("a </think> b")]
    token_ids += [*model.tokenizer.encode("</think>"), *spelled(CALL)]
    parts = parts_of(outputs_of(model, chat_request(AUTO), token_ids))
    assert parts == Parts("a </think> b", CALL)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_stop_strings_apply_after_the_thought(model_with, vocabulary):
    model = model_with(*VOCABULARIES[vocabulary])
    token_ids = model.tokenizer.encode("<think>Task: a</think>\n\nYes. Task: b")
    outputs = outputs_of(model, chat_request(stop=["Task:", "\n\n"]), token_ids)
    assert parts_of(outputs) == Parts("Task: a", "Yes. ")
    assert outputs[-1].stop_string == "Task:"
    thought_ids = model.tokenizer.encode("<think>Task: a</think>")
    assert outputs[-1].usage.reasoning_tokens in (len(thought_ids), len(thought_ids) - 6)


def test_a_stop_string_may_be_a_marker(model_with):
    request = chat_request(AUTO, stop=["</tool_call>"])
    assert read(model_with(TAGS), request, f"{CALL}\n{CALL}") == Parts(calls=(ONE,))


@pytest.mark.parametrize(
    ("ending", "text", "expected"),
    [
        ("<think>\n", "a</think>b", Parts("a", "b")),
        ("<think>\n", "cut short </thi", Parts("cut short </thi")),
        ("<think>\n</think>\n", "<think>a", Parts(text="<think>a")),
    ],
)
def test_the_end_of_the_prompt_says_where_the_answer_begins(model_with, ending, text, expected):
    assert read(model_with(ending=ending), chat_request(), text) == expected


@pytest.mark.parametrize(("begun", "reasoning"), [("<think>So", "a"), ("<think>So</think>", "")])
def test_a_continued_message_goes_on_in_the_part_that_it_reached(model_with, begun, reasoning):
    messages = [USER, {"role": "assistant", "content": begun}]
    request = Request("", None, [Chat(messages, continues_final_message=True)], SamplingParams())
    assert read(model_with(), request, "a").reasoning == reasoning


def test_an_answer_ends_with_its_only_allowed_call(model_with):
    model = model_with()
    request = chat_request(Tools([TOOL], is_parallel=False))
    outputs = outputs_of(model, request, model.tokenizer.encode(f"{CALL}{CALL}more"))
    assert parts_of(outputs) == Parts(calls=(ONE,))
    assert reason_name(outputs[-1].finish_reason) == "tool_calls"


@pytest.mark.parametrize(
    "tools", [Tools([TOOL], "none"), Tools([TOOL, Tool("g")], allowed=["g"])], ids=["none", "other"]
)
def test_a_tool_that_may_not_be_called_is_not(model_with, tools):
    assert read(model_with(), chat_request(tools), CALL) == Parts(text=CALL)


@pytest.mark.parametrize("parser", CALL_FORMATS)
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_call_that_is_cut_off_anywhere_is_never_content(model_with, parser, mode):
    calls = CALL_FORMATS[parser]("")
    model = model_with(calls.markers, tool_call_parser=parser)
    text = calls.write_calls([{"name": "f", "arguments": {"code": "ab", "n": 1}}])
    if calls.bare_start and mode == "auto":
        text = calls.openers[0] + text  # Without it, the beginning may as well be JSON content.
    token_ids = model.tokenizer.encode(text)
    request = chat_request(Tools([Tool("f", None, {"type": "object"})], mode))
    first_length = 1 if mode == "required" else len(model.tokenizer.encode(calls.openers[0]))
    for length in range(first_length, len(token_ids) + 1):
        outputs = outputs_of(model, request, token_ids[:length], is_cut_off=True)
        assert parts_of(outputs).text == "", model.tokenizer.decode(token_ids[:length], False)
        for call in (call for output in outputs for call in output.tool_calls):
            assert json.loads(call.arguments) == {"code": "ab", "n": 1}
        assert reason_name(outputs[-1].finish_reason) == "length"
    assert outputs[-1].usage.completion_tokens == len(token_ids)


@pytest.mark.parametrize("parser", CALL_FORMATS)
def test_a_calls_arguments_stream_as_they_come(model_with, parser):
    model = model_with(tool_call_parser=parser)
    text = CALL_FORMATS[parser]("").write_calls([{"name": "f", "arguments": {"code": "x" * 50}}])
    outputs = outputs_of(model, chat_request(AUTO), model.tokenizer.encode(text))
    pieces = [delta.arguments for output in outputs for delta in output.tool_call_deltas]
    assert [piece.count("x") for piece in pieces if "x" in piece] == [1] * 50


def test_blocks_keep_their_order_however_many_tokens_an_output_has(model_with):
    model = model_with()
    token_ids = model.tokenizer.encode(f"<think>a</think>b {CALL} c {CALL}{CALL} d")

    def blocks(interval):
        splitter = BlockSplitter()
        found = []
        for output in outputs_of(model, chat_request(AUTO), token_ids, interval=interval):
            for delta in splitter.deltas(output):
                if delta.opens_block:
                    found.append(delta.call_name)
                found[-1] += delta.text
        return found

    call = 'f{"n": 1}'
    assert blocks(1) == blocks(30) == blocks(999) == ["a", "b", call, "c", call, call, "d"]


def fragments_of(parser):
    """Returns pieces from which nearly right answers in the format can be put together."""
    calls = CALL_FORMATS[parser]("")
    block = calls.write_calls([{"name": "f", "arguments": {"code": 'a"', "note": None, "n": 1}}])
    cuts = st.integers(0, len(block))
    slices = st.builds(lambda start, end: block[start:end], cuts | st.just(0), cuts | st.none())
    words = [block, *calls.markers, *TAGS, " ", "\n", "a", "STOP", '"', "\\", "{", "}", "[", ";"]
    return st.lists(st.sampled_from(words) | slices, max_size=8).map("".join)


@pytest.mark.parametrize("parser", CALL_FORMATS)
@settings(max_examples=150, derandomize=True, deadline=None)
@given(data=st.data(), has_tokens=st.booleans(), is_cut_off=st.booleans())
def test_any_output_is_split_alike_wherever_it_is_cut(
    model_with, parser, data, has_tokens, is_cut_off
):
    tokens = (*TAGS, *CALL_FORMATS[parser]("").markers) if has_tokens else ()
    model = model_with(tokens, tool_call_parser=parser)
    prepared = model.prepare(chat_request(AUTO, stop=["STOP"]))
    markers = Markers(model.tokenizer, prepared.output_format.markers, skips_special=True)
    text = markers.encode(data.draw(fragments_of(parser)))

    def split(cuts):
        parts = AnswerParts(markers)
        reader = OutputParser(prepared.request, prepared.output_format, markers, parts)
        outputs = []
        for start, end in pairwise([0, *sorted(cuts), None]):
            is_last = end is None
            if reader.stop_string is None:
                reader.push(text[start:end], is_last, is_last and is_cut_off and "STOP" not in text)
                outputs.append(GenerateResponse())
                parts.move_to(outputs[-1])
        return parts_of(outputs), sum(len(output.tool_calls) for output in outputs)

    some_cuts = data.draw(st.sets(st.integers(0, len(text)), max_size=6))
    assert split(some_cuts) == split(range(len(text) + 1)) == split([])


@pytest.mark.parametrize(
    ("template", "parser", "text"),
    [
        ("", "mistral", "[THINK]a[/THINK]b"),
        ("{# [THINK] [/THINK] #}", "auto", "[THINK]a[/THINK]b"),
        ("{# </think> #}", "auto", "<think>a</think>b"),
        ("", "granite", "<think>a</think><response>b</response>"),
        (
            "{# Here is my thought process: Here is my response: #}",
            "auto",
            "Here is my thought process:\na\nHere is my response:\nb",
        ),
    ],
)
def test_each_family_marks_its_thought_in_its_own_way(model_with, template, parser, text):
    model = model_with(ending=template, reasoning_parser=parser)
    assert read(model, chat_request(), text) == Parts("a", "b")


@pytest.mark.parametrize(("markers", "parser"), [((), "auto"), (TAGS, "none")])
def test_a_thought_stays_in_the_text_if_no_parser_applies(model_with, markers, parser):
    model = model_with(markers, False, reasoning_parser=parser)
    assert read(model, chat_request(), "<think>a</think>b") == Parts(text="<think>a</think>b")


@pytest.mark.parametrize(
    ("is_special", "fields"),
    [(True, {}), (False, {"reasoning_effort": "low"}), (False, {"wants_thought_apart": True})],
    ids=["markers that would vanish", "an effort", "an API with reasoning"],
)
def test_by_default_a_thought_is_split_off_where_no_client_looks_for_it_in_the_text(
    model_with, is_special, fields
):
    model = model_with(TAGS, is_special, reasoning_parser="none")
    request = Request("", None, [Chat([USER], **fields)], SamplingParams())
    assert read(model, request, "<think>a</think>b") == Parts("a", "b")


def test_a_tokenizer_with_think_tokens_is_enough_to_choose_the_parser(model_with):
    model = model_with(TAGS, False, reasoning_parser="auto")
    assert read(model, chat_request(), "<think>a</think>b") == Parts("a", "b")


@pytest.mark.parametrize(
    ("parser", "text", "expected"),
    [
        ("llama3_json", ' {"name": "Ann", "age": 3}', Parts(text=' {"name": "Ann", "age": 3}')),
        ("llama3_json", f"As in {BARE}", Parts(text=f"As in {BARE}")),
        ("llama3_json", f"<|python_tag|>{BARE}; {BARE}", Parts(calls=(ONE, ONE))),
        ("llama3_json", '{"type": "function", ' + BARE[1:], Parts(calls=(ONE,))),
        ("mistral", 'See.[TOOL_CALLS]f{"n": 1}', Parts("", "See.", (ONE,))),
        ("granite", f"<tool_call>[{BARE}]", Parts(calls=(ONE,))),
    ],
)
def test_a_format_takes_the_variants_that_its_models_write(model_with, parser, text, expected):
    assert read(model_with(tool_call_parser=parser), chat_request(AUTO), text) == expected
