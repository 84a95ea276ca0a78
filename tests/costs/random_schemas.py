"""Kinds of costly schema, each as a function of a size, and a seeded choice of that size."""

import json
import math

from pdmesh.sampling.params import MAX_GRAMMAR_CHARACTERS
from tests.support.costly_grammars import pattern_schema, ref_chain_schema

MAX_SCHEMA_CHARACTERS = MAX_GRAMMAR_CHARACTERS - 1000
"""This leaves room for the rest of the grammar."""
MAX_COUNT = 2**32
MAX_NESTING = 28
"""A body may nest 64 deep, and a level of a schema takes two of those."""


def object_of(values, required=True):
    properties = {f"p{index}": value for index, value in enumerate(values)}
    return {"type": "object", "properties": properties, "required": [*properties] * required}


def doubling_refs(size, keyword):
    """Each definition uses the next one twice, so expanding them all takes 2**size steps."""
    links = {
        f"d{index}": {keyword: [{"$ref": f"#/$defs/d{index + 1}"}] * 2} for index in range(size)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{size}": object_of([{}])}}


def product(size):
    choices = (
        {"anyOf": [{"type": "object", "required": [f"{side}{index}"]} for side in "ab"]}
        for index in range(size)
    )
    return {"allOf": list(choices)}


def nested_arrays(size):
    schema = {"type": "integer"}
    for _ in range(min(size, MAX_NESTING)):
        schema = {"type": "array", "items": schema, "minItems": size, "maxItems": 2 * size}
    return schema


def number(size):
    return {"type": "number", "minimum": -size - 0.001, "maximum": size * 1e9, "multipleOf": 0.01}


KINDS = {
    "ref_chain": ref_chain_schema,
    "all_of_doubling": lambda size: doubling_refs(size, "allOf"),
    "any_of_doubling": lambda size: doubling_refs(size, "anyOf"),
    "all_of_any_of": product,
    "one_of": lambda size: {"oneOf": [{"const": index} for index in range(size)]},
    "any_of_objects": lambda size: {
        "anyOf": [object_of([{"type": "string"}, {"const": index}]) for index in range(size)]
    },
    "enum": lambda size: {"enum": [f"v{index * 7919}" for index in range(size)]},
    "const": lambda size: {"const": "".join(f"{index} " for index in range(size))},
    "required": lambda size: object_of({"type": "string"} for _ in range(size)),
    "optional": lambda size: object_of(({} for _ in range(size)), required=False),
    "lengths": lambda size: object_of({"maxLength": index + 1} for index in range(size)),
    "all_of_patterns": lambda size: {
        "allOf": [pattern_schema(f"{index}.") for index in range(size)]
    },
    "alternatives": lambda size: pattern_schema("|".join(f"{index}.*x" for index in range(size))),
    "overlapping_one_of": lambda size: {"oneOf": [{"required": [f"p{i}"]} for i in range(size)]},
    "conditions": lambda size: {
        "allOf": [{"if": {"required": [f"p{i}"]}, "then": {"required": ["q"]}} for i in range(size)]
    },
    "negated_enum": lambda size: {"not": {"enum": [f"v{index * 7919}" for index in range(size)]}},
    "listed_keys": lambda size: {"propertyNames": {"enum": [f"p{i}" for i in range(size)]}},
    "lookaheads": lambda size: pattern_schema("^" + "".join(f"(?=.*{i})" for i in range(size))),
    "groups": lambda size: pattern_schema("(" * size + "a" + ")*" * size),
    # The length of the rest doesn't grow with their size.
    "repeat": lambda size: pattern_schema(f"^a{{{size}}}$"),
    "nested_repeat": lambda size: pattern_schema(f"^(a{{{size}}}){{{size}}}$"),
    "late_repeat": lambda size: pattern_schema(f"^[xy]{{2}}(ab){{{size}}}$"),
    "ambiguous_repeat": lambda size: pattern_schema(f"^(\\w{{1,{size}}} ?){{1,{size}}}$"),
    "lookback": lambda size: pattern_schema(f"^[a-z]*[a-m][a-z]{{{size}}}$"),
    "string_length": lambda size: {"type": "string", "minLength": size, "maxLength": 2 * size},
    "items": lambda size: {"type": "array", "items": {"const": 1}, "minItems": size},
    "nested_arrays": nested_arrays,
    "multiple_of": lambda size: {"type": "integer", "multipleOf": size},
    "number": number,
}


def largest_size(build):
    """Returns a size whose schema is within a few percent of the limit on its length."""
    size = 100
    if len(json.dumps(build(2 * size))) < 1.5 * len(json.dumps(build(size))):
        return MAX_COUNT
    for _ in range(3):
        size = size * MAX_SCHEMA_CHARACTERS // len(json.dumps(build(size)))
    return size * 99 // 100


def random_schema(rng, kind):
    """Returns a size and its schema. The limits on time, memory and stack lie at any scale."""
    largest = largest_size(KINDS[kind])
    size = largest if rng.random() < 0.3 else int(math.exp(rng.uniform(2, math.log(largest))))
    return size, KINDS[kind](size)
