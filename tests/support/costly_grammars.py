"""Schemas that are costly to enforce, and chat requests that carry them."""

import itertools
import string

GRAMMAR_HELPER = "pdmesh.sampling.grammar_helper"
"""The command line of a fork server, and of each of its helpers, has this word."""
CHAT_PATH = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
ORDINARY_SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


def pattern_schema(pattern):
    return {"type": "string", "pattern": pattern}


def ref_chain_schema(length=3000):
    """Each definition only refers to the next. At this length llguidance overflows its stack."""
    # Short names keep a prompt that lists the schema as a tool's within 65,536 tokens.
    spellings = itertools.product(string.ascii_lowercase, repeat=3)
    names = ["".join(letters) for letters in itertools.islice(spellings, length + 1)]
    links = {name: {"$ref": f"#/$defs/{after}"} for name, after in itertools.pairwise(names)}
    return {"$ref": f"#/$defs/{names[0]}", "$defs": links | {names[-1]: {"type": "boolean"}}}


def nested_repeat_schema(count=10000):
    """Its first mask takes seconds and hundreds of megabytes, and then fails."""
    return pattern_schema(f"^(a{{{count}}}){{10000}}$")


def late_nested_repeat_schema(count=10000):
    """It compiles quickly, and fails as `nested_repeat_schema` does once the answer has begun."""
    return pattern_schema(f"^[xy]{{3}}(a{{{count}}}){{10000}}$")


def long_repeat_schema(count=100000):
    """It can be enforced, but each mask takes tens of milliseconds."""
    return pattern_schema(f"^a{{{count}}}$")


def as_arguments(schema):
    """Returns a tool's parameters, which must be an object, with the schema as their one value."""
    value = {key: part for key, part in schema.items() if key != "$defs"}
    arguments = {"type": "object", "properties": {"v": value}, "required": ["v"]}
    return arguments | {"$defs": schema.get("$defs", {})}


def chat_body(schema, as_tool=False, **options):
    """Returns a body for CHAT_PATH, with the schema in `response_format` or in a forced tool."""
    if as_tool:
        function = {"name": "f", "parameters": as_arguments(schema)}
        constraint = {
            "tools": [{"type": "function", "function": function}],
            "tool_choice": "required",
        }
    else:
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        constraint = {"response_format": form}
    return {"messages": MESSAGES, "max_tokens": 6} | constraint | options


def ref_chain_body(length=3000, as_tool=False):
    return chat_body(ref_chain_schema(length), as_tool)


def nested_repeat_body(count=10000, as_tool=False):
    """Change `count` for each request, so that no cache could help."""
    return chat_body(nested_repeat_schema(count), as_tool)


def long_repeat_body(count=100000, as_tool=False):
    return chat_body(long_repeat_schema(count), as_tool, n=48)
