"""Tools as text: how a model is told of them, and how its calls are read back."""

import json
import re
import uuid
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import orjson

from pdmesh.v1.inference_pb2 import ToolCall

from .request import Json, Tool

OPEN, CLOSE = "<tool_call>", "</tool_call>"
INSTRUCTIONS = (
    "You can call these functions:\n{functions}\n"
    'To call one, write:\n' + OPEN + '\n{{"name": NAME, "arguments": OBJECT}}\n' + CLOSE
)  # fmt: skip


def for_template(tools: Sequence[Tool]) -> list[Json]:
    return [{"type": "function", "function": _function(tool)} for tool in tools]


def _function(tool: Tool) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {name: value for name, value in fields.items() if value is not None}


def as_plain_messages(messages: Sequence[Json], tools: Sequence[Tool]) -> list[Json]:
    """For a template that doesn't know this form of call: tools, calls and results become text."""
    plain: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if tools:
        text = INSTRUCTIONS.format(functions="\n".join(_dump(_function(t)) for t in tools))
        if plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain


def _with_calls_as_text(message: Json) -> Json:
    message = dict(message)
    calls = [f"{OPEN}\n{_dump(c['function'])}\n{CLOSE}" for c in message.pop("tool_calls", [])]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_call(text: str, tools: Sequence[Tool]) -> ToolCall | None:
    """What stood between the markers: JSON, or `<function=` tags. None unless it calls a tool."""
    by_name = {tool.name: tool for tool in tools}
    if tagged := re.fullmatch(r"\s*<function=([^>]*)>(.*)</function>\s*", text, re.DOTALL):
        name = tagged[1]
        arguments = _tagged_arguments(tagged[2], by_name[name]) if name in by_name else None
    else:
        call = _parsed(text)
        name, arguments = (
            call.get(k) if isinstance(call, dict) else None for k in ("name", "arguments")
        )
    if not (isinstance(name, str) and name in by_name and isinstance(arguments, dict)):
        return None
    return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=name, arguments=_dump(arguments))


def _tagged_arguments(text: str, tool: Tool) -> Json:
    """A value is written bare, so only the schema says whether 12 is a number or a string."""
    properties = (tool.parameters or {}).get("properties")
    arguments = {}
    for key, value in re.findall(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", text, re.DOTALL):
        schema = properties.get(key) if isinstance(properties, dict) else None
        arguments[key] = value if _may_be_text(schema) else _parsed(_PYTHON.get(value, value))
    return arguments


_PYTHON = {"True": "true", "False": "false", "None": "null"}


def _may_be_text(schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds, options = schema.get("type"), schema.get("anyOf")
    is_text = kinds == "string" or (isinstance(kinds, list) and "string" in kinds)
    return is_text or (isinstance(options, list) and any(map(_may_be_text, options)))


def _parsed(text: str) -> Any:
    """The text itself if it isn't JSON."""
    try:
        orjson.loads(text)  # It bounds the depth, and refuses NaN.
        return json.loads(text)  # It keeps long integers whole.
    except (ValueError, RecursionError):
        return text
