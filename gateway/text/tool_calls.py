"""Describes tools to a model in text, and reads the model's tool calls back from text."""

import json
import re
import uuid
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import orjson

from pdmesh.v1.inference_pb2 import ToolCall

from ..request import Json, Tool

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
INSTRUCTIONS = (
    "You can call these functions:\n{functions}\n"
    'To call one, write:\n' + CALL_START + '\n{{"name": NAME, "arguments": OBJECT}}\n' + CALL_END
)  # fmt: skip
JSON_OF_PYTHON_LITERAL = {"True": "true", "False": "false", "None": "null"}
CALL_ID_DIGITS = 24
TEXT_SCHEMA = {"type": "string"}


def for_template(tools: Sequence[Tool]) -> list[Json]:
    return [{"type": "function", "function": _function(tool)} for tool in tools]


def _function(tool: Tool) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {name: value for name, value in fields.items() if value is not None}


def as_plain_messages(messages: Sequence[Json], tools: Sequence[Tool]) -> list[Json]:
    """Writes tools, calls and results as text, for a template that doesn't know these markers."""
    plain: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, group)
    if tools:
        functions = "\n".join(_dump(_function(tool)) for tool in tools)
        text = INSTRUCTIONS.format(functions=functions)
        if plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain


def _with_calls_as_text(message: Json) -> Json:
    message = dict(message)
    parts = [message["content"]] if message["content"] else []
    for call in message.pop("tool_calls", []):
        parts.append(f"{CALL_START}\n{_dump(call['function'])}\n{CALL_END}")
    return message | {"content": "\n".join(parts)}


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_call(text: str, tools: Sequence[Tool]) -> ToolCall | None:
    """Reads the JSON or `<function=` tags between the markers. None means that it is no call."""
    by_name = {tool.name: tool for tool in tools}
    name: object = None
    arguments: object = None
    if tagged := re.fullmatch(r"\s*<function=([^>]*)>(.*)</function>\s*", text, re.DOTALL):
        name = tagged[1]
        if tool := by_name.get(tagged[1]):
            arguments = _tagged_arguments(tagged[2], tool)
    elif isinstance(call := _json_or_text(text), dict):
        name = call.get("name")
        arguments = call.get("arguments")
    if not (isinstance(name, str) and name in by_name and isinstance(arguments, dict)):
        return None
    call_id = f"call_{uuid.uuid4().hex[:CALL_ID_DIGITS]}"
    return ToolCall(id=call_id, name=name, arguments=_dump(arguments))


def for_reading_calls(tool: Tool) -> Tool:
    """Returns the tool with only as much of its schema as `read_call` looks at."""
    properties = (tool.parameters or {}).get("properties")
    if not isinstance(properties, dict):
        return Tool(tool.name)
    text_keys = [key for key, schema in properties.items() if _may_be_text(schema)]
    return Tool(tool.name, None, {"properties": dict.fromkeys(text_keys, TEXT_SCHEMA)})


def _tagged_arguments(text: str, tool: Tool) -> Json:
    """A value is written bare, so only the schema says whether 12 is a number or a string."""
    properties = (tool.parameters or {}).get("properties")
    arguments = {}
    # A regular expression would search to the end again from each tag that is never closed.
    for element in text.split("</parameter>")[:-1]:
        key, is_tagged, value = element.partition("<parameter=")[2].partition(">")
        if not is_tagged:
            continue
        value = value.removeprefix("\n").removesuffix("\n")
        schema = properties.get(key) if isinstance(properties, dict) else None
        if _may_be_text(schema):
            arguments[key] = value
        else:
            arguments[key] = _json_or_text(JSON_OF_PYTHON_LITERAL.get(value, value))
    return arguments


def _may_be_text(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds = schema.get("type")
    options = schema.get("anyOf")
    is_text = kinds == "string" or (isinstance(kinds, list) and "string" in kinds)
    return is_text or (isinstance(options, list) and any(map(_may_be_text, options)))


def _json_or_text(text: str) -> Any:
    """Returns the JSON value in the text, or the text itself if it isn't JSON."""
    try:
        orjson.loads(text)  # This parser bounds the depth, and refuses NaN.
        return json.loads(text)  # This one keeps long integers whole.
    except (ValueError, RecursionError):
        return text
