"""A strict schema is enforced exactly or refused. Any other never rules out a valid answer."""

import enum
import itertools
import os
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pdmesh.gateway.request import JsonSchema

from pdmesh.errors import RequestError
from tests.support.matching import Matcher, grammar_of

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
FUZZ_SEED = os.environ.get("FUZZ_SEED", "0")
INTEGER = {"type": "integer"}
STRING = {"type": "string"}
UUID1 = "c232ab00-9414-11ec-b3c8-9f6bdeced846"
UUID4 = "919108f7-52d1-4320-9bac-f847db4148a8"


class Color(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def matching(pattern):
    return STRING | {"pattern": pattern}


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


EXACT = {
    "path": (of(Path), ["a/b"], [1]),
    "secret": (of(pydantic.SecretStr), ["x"], [None]),
    "uuid4": (of(pydantic.UUID4), [UUID4], [UUID1, "x"]),
    "literal keys": (
        of(dict[Literal["a", "b"], int]),
        [{}, {"b": 1}, {"a": 1, "b": 2}],
        [{"c": 1}, {"a": "x"}],
    ),
    "many listed keys": (
        {"propertyNames": {"enum": [f"k.{index}" for index in range(300)]}},
        [{"k.299": 1, "k.0": 1}],
        [{"k.300": 1}, {"kx1": 1}],
    ),
    "enum keys": (of(dict[Color, int]), [{"red": 1}], [{"green": 1}]),
    "uuid keys": (of(dict[uuid.UUID, int]), [{UUID1: 1}], [{"a": 1}, {UUID1: "x"}]),
    "short keys": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}, 3], [{"abc": 1}]),
    "zod's record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{"any": 1}],
        [{"any": "x"}],
    ),
    "keys with a pattern": (
        {"propertyNames": matching("^x-"), "additionalProperties": INTEGER},
        [{"x-a": 1}],
        [{"a": 1}, {"x-a": "x"}],
    ),
    "set of an enum": (of(set[Color]), [[], ["blue", "red"]], [["red", "red"], ["green"]]),
    "recursive discriminated union": (
        of(Branch),
        [{"child": {"kind": "branch", "child": {"kind": "leaf"}}}],
        [{"child": {}}, {"child": {"kind": "branch"}}],
    ),
    "oneOf of references": (
        {"oneOf": [{"$ref": "#/$defs/a"}, INTEGER], "$defs": {"a": STRING}},
        ["a", 1],
        [None],
    ),
    "oneOf with an empty object": (
        {"oneOf": [{"const": {}}, object_of(["a"])]},
        [{}, {"a": 1}],
        [{"b": 1}],
    ),
    "oneOf of ranges": (
        INTEGER | {"oneOf": [{"maximum": 0}, {"exclusiveMinimum": 5}]},
        [0, 6],
        [5],
    ),
    "oneOf that overlaps": (
        object_of(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf with its tag required beside it": (
        object_of(["k"])
        | {"oneOf": [{"properties": {"k": matching("^.$") | {"const": k}}} for k in "ab"]},
        [{"k": "b"}],
        [{"k": "c"}],
    ),
    "not": (STRING | {"not": {"enum": ["a", "a]b"]}}, ["", "a]", "a]bc", "é"], ["a", "a]b"]),
    "zod's undefined": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "if": (
        object_of(["unit"], unit=STRING, n=INTEGER)
        | {"if": {"properties": {"unit": {"const": "kg"}}}, "then": {"required": ["n"]}},
        [{"unit": "kg", "n": 1}, {"unit": "k"}],
        [{"unit": "kg"}],
    ),
    "a condition in each of many options": (
        {"anyOf": [object_of([k]) | {"dependentRequired": {k: ["z"]}} for k in "abcdefghij"]},
        [{"j": 1, "z": 1}],
        [{"j": 1}],
    ),
    "dependentRequired": (
        object_of(a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "unevaluatedProperties": (
        object_of(a=INTEGER) | {"unevaluatedProperties": False},
        [{"a": 1}],
        [{"b": 1}],
    ),
    "lookaheads at the start": (
        matching(r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!_])(?=\S+$).{5,64}$"),
        ["a1B!!"],
        ["a1b!!", "abB!!", "a1B!", "a1B! "],
    ),
    "JavaScript's spellings": (matching(r"^[^[\]]\<[^]{,2}{$"), ["a<\n{"], ["[<{", "a<abc{"]),
    "Rust's classes": (matching("^[[:digit:][a-c]][a-z&&[^b]]$"), ["1a", "cc"], ["da", "1b"]),
    "multipleOf": ({"type": "number", "multipleOf": 0.25}, [-1.75], [0.3]),
    "a limit that nothing reaches": (STRING | {"maxLength": 2**53, "minLength": 1.0}, ["a"], [""]),
    "disjoint patternProperties": (
        {"patternProperties": {"^[a-z]+$": INTEGER, "^[0-9]+$": STRING}},
        [{"a": 1, "1": "a"}],
        [{"a": "a"}],
    ),
    "a reference into a oneOf": (
        object_of(a={"oneOf": [INTEGER, STRING]}, b={"$ref": "#/properties/a/oneOf/1"}),
        [{"b": "x"}],
        [{"b": 1}],
    ),
    "ids and anchors": (
        object_of(a={"$ref": "n.json"}, b={"$ref": "#text"})
        | {
            "$id": "https://example.com/root.json",
            "$defs": {
                "n": {"$id": "n.json", "$ref": "#/$defs/n", "$defs": {"n": INTEGER}},
                "t": STRING | {"$anchor": "text"},
            },
        },
        [{"a": 1, "b": "x"}],
        [{"a": "x"}, {"b": 1}],
    ),
    "keywords that can't apply": (
        INTEGER | {"format": "regex", "required": True, "$defs": {"unused": {"contains": {}}}},
        [1],
        ["a"],
    ),
    "keywords of a later draft": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "type": "array", "contains": {}},
        [[]],
        [1],
    ),
    "properties with the names of keywords": (
        object_of(["not"], **{"not": {"const": {"oneOf": 1}}}),
        [{"not": {"oneOf": 1}}],
        [{"not": {"anyOf": 1}}],
    ),
}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][\w\-]*\.)+[a-z]{2,}$"
)
LOOSE = {
    "uniqueItems at # can't be enforced;": (of(set[str]), [["a", "b"]], [[1]]),
    "uniqueItems at # can't be enforced, because its items have over 4": (
        of(set[Literal[1, 2, 3, 4, 5]]),
        [[5, 4, 3, 2, 1]],
        [[1] * 6],
    ),
    "pattern at #/anyOf/1 can't be enforced, because it has a lookahead": (
        {"anyOf": [{"type": "number"}, matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")]},
        [1.5, "-1.5"],
        ["a"],
    ),
    "pattern at #/properties/a~1b can't": (
        object_of(**{"a/b": matching(ZOD_EMAIL)}),
        [{"a/b": "a.b@c.de"}],
        [{"a/b": "a"}],
    ),
    "because it has a backreference": (matching(r"^(a|b)-\1$"), ["a-a"], ["c-c"]),
    "because it has a word boundary": (matching(r"\bcat\b"), ["a cat."], ["dog"]),
    "because it has an anchor": (matching(r"^(a$|b)c?$"), ["a", "bc"], ["c"]),
    "format at # can't be enforced, because regex is not among": (of(re.Pattern), ["a+"], [1]),
    "oneOf at # can't be enforced, because one value may fit both its options 0 and 2": (
        {"oneOf": [matching("^a"), INTEGER, matching("b$")]},
        ["a", "b", 1],
        ["c"],
    ),
    "if at #/allOf/7 can't be enforced, because it makes too many alternatives": (
        {"allOf": [{"if": {"required": [key]}, "then": {"required": ["z"]}} for key in "abcdefgh"]},
        [{"a": 1, "z": 1}],
        [{"a": 1}],
    ),
    "not at # can't": (STRING | {"not": {"pattern": "a"}}, ["b"], [1]),
    "if at # can't": (
        STRING | {"if": {"pattern": "^a"}, "then": {"minLength": 3}, "else": {"maxLength": 1}},
        ["abc", "b"],
        ["bc"],
    ),
    "contains at # can't": ({"type": "array", "contains": INTEGER}, [["a", 1]], [[]]),
    "multipleOf at # can't": ({"type": "number", "multipleOf": 1 / 3, "minimum": 0}, [1], [-1]),
    "minimum at # can't": (INTEGER | {"minimum": -(2**63), "maximum": 5}, [-7], [6]),
    "minProperties at # can't": (
        object_of(a=INTEGER, b=INTEGER) | {"minProperties": 2},
        [{"a": 1, "b": 2}],
        [{"a": "x"}],
    ),
    "patternProperties at # can't be enforced, because one key may match two": (
        {"patternProperties": {"a": INTEGER, "b": STRING}, "additionalProperties": False},
        [{"a": 1, "b": "x"}],
        [{"c": 1}, {"a": None}],
    ),
    "propertyNames at # can't be enforced, because it lists keys that are not": (
        {"propertyNames": {"enum": [1, 2]}},
        [{"1": 0}],
        [{"3": 0}],
    ),
    "unevaluatedProperties at # can't be enforced, because it is beside allOf": (
        {"allOf": [object_of(a=INTEGER)], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"a": "x"}],
    ),
}


def check(schema, is_strict, allowed, forbidden):
    matcher = Matcher(JsonSchema(schema, is_strict))
    assert list(filter(matcher.allows_value, allowed + forbidden)) == allowed


@pytest.mark.parametrize("is_strict", [True, False])
@pytest.mark.parametrize("name", EXACT)
def test_what_can_be_made_exact_is_enforced_whatever_strict_says(name, is_strict):
    schema, allowed, forbidden = EXACT[name]
    check(schema, is_strict, allowed, forbidden)


@pytest.mark.parametrize("refusal", LOOSE)
def test_a_keyword_that_cannot_be_enforced_is_loosened_or_under_strict_refused(refusal):
    schema, allowed, forbidden = LOOSE[refusal]
    check(schema, False, allowed, forbidden)
    with pytest.raises(RequestError, match=f"^field: .*{re.escape(refusal)}"):
        grammar_of(JsonSchema(schema, is_strict=True))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (object_of(a={"type": "text"}), "type at #/properties/a must be one or more of integer,"),
        ({"items": {"minLength": -1}}, "minLength at #/items must be a whole number"),
        ({"required": True}, "required at # must be a list of strings"),
        ({"if": {}, "then": {"anyOf": 1}}, "anyOf at #/then must be a list"),
        (object_of(a=3), "properties at # must hold only schemas"),
        ({"anyOf": [{"$ref": "#/$defs/a"}]}, "$ref at #/anyOf/0 names no part of this schema"),
        ({"$ref": "https://example.com/a.json"}, "$ref at # names no part of this schema"),
        ({"description": "a" * (256 << 10)}, "may have at most 262144 characters"),
    ],
)
def test_a_malformed_schema_is_refused_with_the_place_of_its_fault(schema, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        grammar_of(JsonSchema(schema))


def test_a_long_one_of_of_tagged_objects_is_proved_disjoint():
    options = [object_of(["k"], k={"const": index}) for index in range(2000)]
    assert '"anyOf"' in grammar_of(JsonSchema({"oneOf": options}, is_strict=True))


def test_nested_conditions_do_not_multiply_the_grammar():
    schema = INTEGER
    for _ in range(25):
        schema = {"if": {"not": schema}, "then": {"minimum": 1}, "else": {"maximum": 5}}
    assert len(grammar_of(JsonSchema(schema))) < 10000


SCALARS = [None, True, False, 0, 1, 2, -1.5, "", "a", "ab", "b"]
VALUES = [*SCALARS, [], [1], [1, 1], [1, "a"], ["a", "b"], {}]
VALUES += [{key: value} for key in "ab" for value in (1, "a", None)]
VALUES += [{"a": first, "b": second} for first in (1, "a") for second in (1, "a")]


def random_schema(rng, depth):
    def sub():
        return random_schema(rng, depth - 1) if rng.random() < 0.93 else rng.random() < 0.5

    def subs():
        return [sub() for _ in range(rng.randint(2, 3))]

    leaves = {
        "type": lambda: rng.choice(["string", "integer", "number", "object", ["array", "null"]]),
        "const": lambda: rng.choice(VALUES),
        "enum": lambda: rng.sample(SCALARS, 3),
        "required": lambda: rng.sample("ab", rng.randint(1, 2)),
        "pattern": lambda: rng.choice(["^a", "b$", "^(?!b)", "^(?=.b)a"]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": ["b"]},
    }
    counts = ["minimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"]
    leaves |= dict.fromkeys([*counts, "minProperties"], lambda: rng.randint(0, 2))
    branches = dict.fromkeys(["oneOf", "anyOf", "allOf"], subs)
    branches |= dict.fromkeys(["not", "items", "additionalProperties", "contains", "if"], sub)
    branches["properties"] = lambda: {key: sub() for key in rng.sample("ab", rng.randint(1, 2))}
    branches["propertyNames"] = lambda: rng.choice([{"enum": ["a", "c"]}, {"pattern": "^b"}])
    makers = leaves | branches if depth else leaves
    names = rng.sample(list(makers), rng.randint(1, 2))
    names += [rng.choice(list(branches))] if depth > 1 else []
    schema = {name: makers[name]() for name in names}
    if "if" in schema:
        schema |= {name: sub() for name in rng.sample(["then", "else"], rng.randint(1, 2))}
    return schema


def orders_of(value):
    """A grammar fixes the order of an object's properties."""
    return map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]


def test_random_schemas_agree_with_the_jsonschema_library():
    """FUZZ_ROUNDS lengthens the run, and FUZZ_SEED varies it."""
    rng = random.Random(FUZZ_SEED)
    num_exact = 0
    for _ in range(FUZZ_ROUNDS):
        schema = random_schema(rng, depth=2)
        valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, VALUES))
        matcher = Matcher(JsonSchema(schema))
        if matcher.error:
            assert not valid, (schema, matcher.error)
            continue
        allowed = [value for value in VALUES if any(map(matcher.allows_value, orders_of(value)))]
        assert set(map(repr, valid)) <= set(map(repr, allowed)), schema
        try:
            grammar_of(JsonSchema(schema, is_strict=True))
        except RequestError:
            continue
        assert repr(allowed) == repr(valid), schema
        num_exact += 1
    assert num_exact > FUZZ_ROUNDS // 8
