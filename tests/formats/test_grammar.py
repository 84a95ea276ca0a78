"""A request's grammar allows the answers that fit its schema and tools, in the model's format."""

import functools
import re
from contextlib import ExitStack, closing

import pytest
from pdmesh.gateway.request import Choices, Grammar, JsonSchema, Regex, Tool, Tools
from pdmesh.gateway.text.grammar_checker import as_client_error
from pdmesh.gateway.text.parsers.model_format import CALL_FORMATS

from pdmesh.errors import RequestError
from pdmesh.sampling.grammars import GATEWAY_POLICY, Grammars
from pdmesh.sampling.masks import unpack_mask
from tests.support import tiny
from tests.support.answers import (
    VOCAB_SIZE,
    chat_request,
    outputs_of,
    parts_of,
    preprocessor_of,
    save_vocabulary,
)

SCHEMA = {
    "type": "object",
    "$defs": {"Level": {"enum": ["3", "high"]}, "Point": {"type": "array", "maxItems": 2}},
    "properties": {
        "n": {"type": "integer"},
        "code": {"type": "string", "description": "Any text."},
        "level": {"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]},
        "at": {"$ref": "#/$defs/Point"},
    },
    "required": ["n"],
    "additionalProperties": False,
}
STRICT = Tool("f", "Does it.", SCHEMA, is_strict=True)
GOOD = [{"n": 1}, {"n": 2, "code": 'a\n"<b>', "level": "3", "at": [1]}, {"n": 3, "level": None}]
BAD = [{}, {"n": "a"}, {"n": 1, "level": "low"}, {"n": 1, "at": [1, 2, 3]}, {"n": 1, "x": 1}]
INTEGER = JsonSchema({"type": "integer"})
PERSON = JsonSchema({"type": "object", "properties": {"name": {"type": "string"}}})
ALL_MARKERS = ["<think>", "</think>"]
ALL_MARKERS += [marker for each in CALL_FORMATS.values() for marker in each("").markers]
VARIANTS = [(parser, "") for parser in CALL_FORMATS]
VARIANTS += [("mistral", "[ARGS]"), ("deepseek_v3", "```json"), ("deepseek_dsml", " calls>")]


class Model:
    def __init__(self, folder, grammars, **settings):
        self.preprocessor = preprocessor_of(folder, **settings)
        self.calls = self.preprocessor.chat_template.format.calls
        self._grammars = grammars

    def call(self, arguments, name="f"):
        return self.calls.write_calls([{"name": name, "arguments": arguments}])

    def read(self, request, text):
        token_ids = self.preprocessor.tokenizer.encode(text)
        return parts_of(outputs_of(self.preprocessor, request, token_ids))

    async def check(self, request, allowed, forbidden):
        grammar = self.preprocessor.prepare(request).request.sampling.grammar
        await self._grammars.prepare(grammar)
        found = [text for text in allowed + forbidden if await self._allows(grammar, text)]
        assert found == allowed

    async def first_answer(self, request):
        """Takes the lowest token that the grammar allows, until it allows the end."""
        grammar = self.preprocessor.prepare(request).request.sampling.grammar
        token_ids = []
        with self._grammars.constrain(grammar) as constraint:
            for _ in range(50):
                (mask,) = await constraint.masks(token_ids, draft_tokens=[])
                allowed = unpack_mask(mask, VOCAB_SIZE)
                if allowed[tiny.EOS]:
                    break
                token_ids.append(int(allowed.argmax()))
        return token_ids

    async def _allows(self, grammar, text):
        token_ids = self.preprocessor.tokenizer.encode(text)
        with self._grammars.constrain(grammar) as constraint:
            masks = await constraint.masks([], draft_tokens=token_ids)
        return len(masks) > len(token_ids) and unpack_mask(masks[-1], VOCAB_SIZE)[tiny.EOS]


@pytest.fixture(scope="module", params=["spelled markers", "added tokens", "special tokens"])
def model_with(request, tmp_path_factory):
    markers = [] if request.param == "spelled markers" else ALL_MARKERS

    @functools.cache
    def folder_with(ending):
        folder = tmp_path_factory.mktemp("vocabulary")
        return save_vocabulary(folder, tiny.TEMPLATE + ending, markers, "special" in request.param)

    with ExitStack() as stack:
        grammars = Grammars(folder_with(""), VOCAB_SIZE, GATEWAY_POLICY)
        stack.enter_context(closing(grammars))
        yield lambda ending="", **settings: Model(folder_with(ending), grammars, **settings)


@pytest.fixture(params=VARIANTS, ids=map(" ".join, VARIANTS))
def model(request, model_with):
    parser, variant = request.param
    return model_with(f"{{#{variant}#}}", tool_call_parser=parser, reasoning_parser="none")


async def test_a_forced_call_is_in_the_models_format_and_follows_its_schema(model):
    request = chat_request(Tools([STRICT], "required"))
    bad = [*map(model.call, BAD), model.call({"n": 1}, "g"), "text", model.call({"n": 1}) * 2]
    await model.check(request, list(map(model.call, GOOD)), bad)
    for arguments in GOOD:
        assert model.read(request, model.call(arguments)).calls == (("f", arguments),)


async def test_a_strict_tool_leaves_text_and_other_tools_free(model):
    request = chat_request(Tools([STRICT, Tool("g", None, SCHEMA)]))
    two = model.calls.write_calls([{"name": "f", "arguments": each} for each in GOOD[:2]])
    allowed = ["just text", two, model.call({"x": "y"}, "g"), model.call({}, "g")]
    await model.check(request, allowed, [*map(model.call, BAD), model.call({}, "h")])


async def test_with_a_schema_and_tools_the_answer_is_either(model):
    request = chat_request(Tools([STRICT]), constraint=PERSON)
    allowed = ['{"name": "Ann"}', "{}", model.call({"n": 1})]
    await model.check(request, allowed, ["text", '{"name": 1}'])


@pytest.mark.parametrize(
    ("ending", "allowed", "forbidden"),
    [
        ("<think>", ["any {text\n</think>\n\n12"], ["12", "</think>a"]),
        ("", ["12", "<think>a</think>12"], ["a</think>12", "", "1a", " 1"]),
        ("<think></think>", ["12"], ["<think>a</think>12"]),
    ],
    ids=["begun", "optional", "ended"],
)
async def test_a_schema_applies_after_the_thought(model_with, ending, allowed, forbidden):
    model = model_with(ending, reasoning_parser="qwen3")
    await model.check(chat_request(constraint=INTEGER), allowed, forbidden)


@pytest.mark.parametrize(
    "constraint",
    [
        Choices(["a b", "{x}"]),
        Regex(r"a b|\{x\}"),
        Grammar('root ::= "a b" | "{" rule_0 "}"\nrule_0 ::= "x"'),
        Grammar('start: "a" "b" | rule_0\nrule_0: "{x}"\n%ignore " "'),
    ],
    ids=["choices", "regex", "gbnf", "lark"],
)
async def test_any_constraint_follows_the_thought_and_leaves_calls_open(model_with, constraint):
    model = model_with(tool_call_parser="hermes", reasoning_parser="qwen3")
    call = model.call({"n": 1})
    allowed = ["a b", "{x}", "<think>hm</think>\n\na b", call, f"<think>hm</think>{call}"]
    forbidden = ["a", "text", f"a b{call}", f" {call}", model.call({})]
    await model.check(chat_request(Tools([STRICT]), constraint=constraint), allowed, forbidden)


@pytest.mark.parametrize("text", ["<|end|>", "a<think>b</think>"])
async def test_a_constraint_that_spells_a_special_token_is_written_as_text(model_with, text):
    model = model_with("<think></think>")
    for constraint, expected in (
        (Choices([text]), text),
        (Regex(re.escape(text)), text),
        (JsonSchema({"const": text}), f'"{text}"'),
    ):
        request = chat_request(constraint=constraint)
        token_ids = await model.first_answer(request)
        assert parts_of(outputs_of(model.preprocessor, request, token_ids)).text == expected


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (
            Regex("a(b"),
            'the regex can\'t be enforced: the pattern "a(b" is invalid: unclosed group',
        ),
        (Grammar("start: a\na: b"), 'the grammar can\'t be enforced: line 2: unknown name: "b"'),
        (Grammar('# Note.\n\nroot ::= ("a"'), "the grammar can't be enforced: line 3: Expected"),
        (Grammar('root ::= root "a"'), "the grammar can't be enforced: no text can follow"),
        (JsonSchema({"enum": []}), "the schema can't be enforced: no value fits it"),
        (JsonSchema({"pattern": "("}), "the schema can't be enforced: a pattern is invalid: uncl"),
        (
            JsonSchema({"patternProperties": {"^a+$": {}, "^[ab]$": {}}}),
            "the schema can't be enforced: one key may match both /^a+$/ and /^[ab]$/",
        ),
        (
            Grammar('start: %json {"oneOf": [{"minimum": 1}, {"maximum": 2}]}'),
            "the grammar can't be enforced: line 1: one value may fit two options of a oneOf",
        ),
    ],
)
async def test_what_llguidance_refuses_is_told_in_the_clients_terms(model_with, constraint, reason):
    model = model_with("<think></think>")
    request = chat_request(constraint=constraint, constraint_field="own")
    with pytest.raises(RequestError) as raised:
        await model.check(request, [], [])
    error = as_client_error(raised.value, model.preprocessor.prepare(request).request)
    assert (error.field, str(error)[: len(reason) + 5]) == ("own", f"own: {reason}")


async def test_a_tools_schema_is_loosened_when_forced_and_refused_when_strict(model):
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    parameters = {"properties": {"at": {"type": "string", "format": "path"}, "tags": tags}}
    arguments = {"at": "a/b", "tags": ["x"]}
    forced = chat_request(Tools([Tool("f", None, parameters)], "required"))
    await model.check(forced, [model.call(arguments)], [model.call({"tags": [1]})])
    assert model.read(forced, model.call(arguments)).calls == (("f", arguments),)
    strict = chat_request(Tools([Tool("f", None, parameters, is_strict=True)]), constraint=PERSON)
    reason = "^tools: uniqueItems at #/properties/tags in the parameters of f can't be enforced"
    with pytest.raises(RequestError, match=reason):
        model.preprocessor.prepare(strict)


async def test_a_bare_string_that_needs_a_pattern_is_written_in_quotes(model_with):
    model = model_with(tool_call_parser="qwen3_xml")
    parameters = {"properties": {"id": {"type": "string", "pattern": "^[0-9]+$"}}}
    request = chat_request(Tools([Tool("f", None, parameters, is_strict=True)]))
    quoted = model.call({"id": '"12"'})
    await model.check(request, [quoted], [model.call({"id": "12"}), model.call({"id": '"a"'})])
    assert model.read(request, quoted).calls == (("f", {"id": "12"}),)


async def test_values_in_tags_need_no_lines_of_their_own(model_with):
    model = model_with(tool_call_parser="qwen3_xml")
    text = model.call(GOOD[1]).replace("\n</parameter>", "</parameter>")
    for key in GOOD[1]:
        text = text.replace(f"={key}>\n", f"={key}>")
    await model.check(chat_request(Tools([STRICT], "required")), [text], [])


def test_what_tags_cannot_enforce_on_a_strict_tool_is_refused_by_name(model_with):
    tool = Tool("f", None, SCHEMA | {"minProperties": 2}, is_strict=True)
    with pytest.raises(RequestError, match=r"tools: minProperties can't be enforced .* of f"):
        model_with(tool_call_parser="qwen3_xml").preprocessor.prepare(chat_request(Tools([tool])))
