"""Reasoning and tool calls: read from text however it is cut, and held to a grammar."""

import json
import shutil
from contextlib import closing
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.request import Chat, Request, Tool, Tools
from pdmesh.gateway.text.grammar import write_grammar
from pdmesh.gateway.text.output_parser import OutputParser, Thinking
from pdmesh.gateway.text.tokenizer import Tokenizer
from tokenizers import AddedToken
from tokenizers import Tokenizer as Library

from pdmesh.sampling.grammars import GATEWAY_POLICY, Grammars
from pdmesh.sampling.masks import unpack_mask
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.inference_pb2 import GenerateResponse
from tests.support import tiny

PROPERTIES = {"n": {"type": "integer"}, "code": {"type": "string"}, "on": {"type": "boolean"}}
TOOL = Tool("f", "Does it.", {"type": "object", "properties": PROPERTIES}, is_strict=True)
AUTO = Tools([TOOL])
FORCED = Tools([TOOL], "required")
BARE = '{"name": "f", "arguments": {"n": 1}}'
CALL = f"<tool_call>\n{BARE}\n</tool_call>"
ONE = ("f", {"n": 1})
TAGGED = (
    "<tool_call>\n<function=f>\n<parameter=n>\n12\n</parameter>\n<parameter=code>\n12\n</parameter>\n"
    "<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
OFF, OPTIONAL, BEGUN = Thinking
# Each case ends with a text, and with the reasoning, content and calls that it holds.
CASES = [
    (OPTIONAL, Tools(), "<think>\nhm, a <b\n</think>\n\nYes. ", ("hm, a <b", "Yes. ", [])),
    (OPTIONAL, Tools(), " <thinker> no <think>", ("", " <thinker> no <think>", [])),
    (OPTIONAL, Tools(), "<thi", ("", "<thi", [])),
    (BEGUN, Tools(), "cut short </thi", ("cut short </thi", "", [])),
    (BEGUN, AUTO, f"{CALL}</think>\n\n{CALL}", (CALL, "", [ONE])),
    (OFF, AUTO, f"Let me see.\n{CALL}\n{CALL}\n", ("", "Let me see.", [ONE, ONE])),
    (OFF, AUTO, TAGGED, ("", "", [("f", {"n": 12, "code": "12", "on": True})])),
    (OFF, Tools([TOOL], is_parallel=False), f"{CALL}{CALL}more", ("", "", [ONE])),
    (OFF, AUTO, "a <tool_call>{</tool_call> b", ("", "a <tool_call>{</tool_call> b", [])),
    (OFF, AUTO, CALL.replace('"f"', '"g"'), ("", CALL.replace('"f"', '"g"'), [])),
    (OFF, AUTO, "1 <tool_c", ("", "1 <tool_c", [])),
    (OFF, Tools([TOOL], "none"), CALL, ("", CALL, [])),
    (OPTIONAL, FORCED, f"<think>a</think>\n{BARE}", ("a", "", [ONE])),
    (OFF, FORCED, BARE[:-3], ("", BARE[:-3], [])),
]


@pytest.mark.parametrize(("thinking", "tools", "text", "expected"), CASES, ids=range(len(CASES)))
@settings(max_examples=30, derandomize=True, deadline=None)
@given(cuts=st.sets(st.integers(0, 200), max_size=30) | st.just(set(range(200))))
def test_parsed_output_does_not_depend_on_where_the_text_is_cut(
    thinking, tools, text, expected, cuts
):
    parser = OutputParser(thinking, tools)
    output = GenerateResponse()
    ends = [0, *sorted(cuts), 999]
    for start, end in pairwise(ends):
        parser.push(text[start:end], end == 999, output)
    calls = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
    assert (output.reasoning, output.text, calls) == expected
    assert [call.index for call in output.tool_calls] == list(range(len(calls)))


@pytest.fixture(scope="module", params=["spelled markers", "a token for each marker, as in Qwen3"])
def vocabulary(request, model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("markers") / "model")
    tokenizer = Library.from_file(str(folder / "tokenizer.json"))
    if "Qwen" in request.param:
        markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
        tokenizer.save(str(folder / "tokenizer.json"))
    with closing(Grammars(folder, 320, GATEWAY_POLICY)) as grammars:
        yield Tokenizer(folder), grammars


@pytest.mark.parametrize(
    ("thinking", "tools", "schema", "allowed", "forbidden"),
    [
        (OFF, Tools(), {"type": "integer"}, ["12"], ["", "1a", " 1"]),
        (BEGUN, Tools(), {"type": "integer"}, ["any {text\n</think>\n\n12"], ["12", "</think>a"]),
        (OPTIONAL, Tools(), {"type": "integer"}, ["12", "<think>a</think>12"], ["a</think>12"]),
        (
            OPTIONAL,
            FORCED,
            None,
            [BARE, f"<think>a</think>\n{BARE}"],
            [CALL, BARE.replace("1", "[]")],
        ),
        (OFF, AUTO, None, ["just text", f"a\n{CALL}\n{CALL}"], [CALL.replace("1", "[]")]),
        (
            OPTIONAL,
            AUTO,
            None,
            ["text", f"<think>a</think>\n\n{CALL}"],
            [CALL.replace('"f"', '"g"')],
        ),
        (OFF, AUTO, {"type": "integer"}, ["12", f"{CALL}\n{CALL}"], ["text"]),
    ],
)
async def test_a_requests_grammar_allows_only_answers_that_fit_its_schema_and_tools(
    vocabulary, thinking, tools, schema, allowed, forbidden
):
    tokenizer, grammars = vocabulary
    request = Request("", None, [Chat([], tools)], SamplingParams(), json_schema=schema)
    grammar = write_grammar(request, thinking, tokenizer)

    async def allows(text):
        ids = tokenizer.encode(text)
        with grammars.constrain(grammar) as constraint:
            masks = await constraint.masks([], draft_tokens=ids)
        return len(masks) > len(ids) and unpack_mask(masks[-1], 320)[tiny.EOS]

    assert [text for text in allowed + forbidden if await allows(text)] == allowed
