"""Reshapes a chat's messages and tools into what its template can show."""

from collections.abc import Sequence
from itertools import groupby

from ..request import Json, Tool
from .parsers.formats import CallFormat


def for_template(tools: Sequence[Tool]) -> list[Json]:
    return [{"type": "function", "function": _function(tool)} for tool in tools]


def _function(tool: Tool) -> Json:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {name: value for name, value in fields.items() if value is not None}


def as_plain_messages(
    messages: Sequence[Json], tools: Sequence[Tool], calls: CallFormat
) -> list[Json]:
    """Writes tools, calls and results as text, for a template that doesn't know them."""
    plain: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += [_with_calls_as_text(message, calls) for message in group]
    if tools:
        text = calls.describe_tools(list(map(_function, tools)))
        if plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain


def _with_calls_as_text(message: Json, calls: CallFormat) -> Json:
    message = dict(message)
    parts = [message["content"]] if message["content"] else []
    if made := message.pop("tool_calls", []):
        parts.append(calls.write_calls([call["function"] for call in made]))
    return message | {"content": "\n".join(parts)}
