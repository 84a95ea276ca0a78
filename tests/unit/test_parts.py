"""Reasoning and tool calls: read from text however it is cut, and held to a grammar."""

import json
import shutil
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.constraints import grammar_of
from pdmesh.gateway.parts import Parts, Thinking
from pdmesh.gateway.request import Chat, Request, Tool, Tools, template_call, template_message
from pdmesh.gateway.tokenizer import Tokenizer
from tokenizers import AddedToken
from tokenizers import Tokenizer as Library

from pdmesh.engine.grammars import GrammarError, Grammars
from pdmesh.engine.sampling import Sampling
from pdmesh.v1.inference_pb2 import GenerateResponse
from tests.support import tiny

PROPERTIES = {"n": {"type": "integer"}, "code": {"type": "string"}, "on": {"type": "boolean"}}
TOOL = Tool("f", "Does it.", {"type": "object", "properties": PROPERTIES}, is_strict=True)
AUTO, FORCED = Tools([TOOL]), Tools([TOOL], "required")
BARE = '{"name": "f", "arguments": {"n": 1}}'
CALL, ONE = f"<tool_call>\n{BARE}\n</tool_call>", ("f", {"n": 1})
TAGGED = (
    "<tool_call>\n<function=f>\n<parameter=n>\n12\n</parameter>\n<parameter=code>\n12\n</parameter>\n"
    "<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
OFF, OPTIONAL, BEGUN = Thinking
# The text, and then its reasoning, content and calls.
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
def test_the_parts_do_not_depend_on_the_cuts(thinking, tools, text, expected, cuts):
    parts, piece, ends = Parts(thinking, tools), GenerateResponse(), [0, *sorted(cuts), 999]
    for start, end in pairwise(ends):
        parts.push(text[start:end], end == 999, piece)
    calls = [(call.name, json.loads(call.arguments)) for call in piece.tool_calls]
    assert (piece.reasoning, piece.text, calls) == expected
    assert [call.index for call in piece.tool_calls] == list(range(len(calls)))


@pytest.fixture(scope="module", params=["spelled markers", "a token for each marker, as in Qwen3"])
def vocabulary(request, model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("markers") / "model")
    tokenizer = Library.from_file(str(folder / "tokenizer.json"))
    if "Qwen" in request.param:
        markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
        tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer, Grammars(folder, 320)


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
def test_a_grammar_allows_what_it_should(vocabulary, thinking, tools, schema, allowed, forbidden):
    tokenizer, grammars = vocabulary
    request = Request("", None, [Chat([], tools)], Sampling(), json_schema=schema)
    grammar = grammar_of(request, thinking, grammars)

    def allows(text):
        ids = [*tokenizer.encode(text).ids, tiny.EOS]
        grammars.keep_only(())
        try:
            return all(grammars.allowed(0, grammar, ids[:at])[id_] for at, id_ in enumerate(ids))
        except GrammarError:
            return False

    assert list(filter(allows, allowed + forbidden)) == allowed


def test_a_template_that_knows_tools_is_given_them_and_another_is_told_in_text(model, tmp_path):
    messages = [
        template_message("assistant", None, tool_calls=[template_call("1", "f", '{"n": 1}')]),
        template_message("tool", "done"),
    ]
    told = Tokenizer(model).render(Chat(messages, AUTO))
    assert all(part in told for part in ("system\nYou can call", '"Does it."', CALL, "\ndone\n"))
    folder = shutil.copytree(model, tmp_path / "model")
    template = "{{ tools[0].function.name }}<tool_call>"
    template += "{{ messages[0].tool_calls[0].function.arguments.n }}"
    (folder / "chat_template.jinja").write_text(template + "{{ messages[1].role }}")
    assert Tokenizer(folder).render(Chat(messages, AUTO)) == "f<tool_call>1tool"
