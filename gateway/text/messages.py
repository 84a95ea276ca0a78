"""Builds a chat's messages in the form that chat templates expect, for every client API."""

from typing import Any

from pdmesh.errors import RequestError, invalid

from .. import limits
from ..request import Json
from .parsers.formats import dump

ROLES = ("system", "developer", "user", "assistant", "tool")


class _ParsedArguments(dict[str, Any]):
    """It keeps the client's spelling of the JSON, for the templates that take it as text."""

    _text: str  # The underscore hides it from templates, to which an attribute is also a key.


def template_message(role: str, content: str | None, **extras: object) -> Json:
    """The extras are `name`, `reasoning_content`, `tool_calls` and `tool_call_id`, if not empty."""
    if role == "function":  # This is OpenAI's older name for the role.
        role = "tool"
    if role not in ROLES:
        raise invalid("messages", "a role must be system, developer, user, assistant or tool")
    if content is None and role not in ("assistant", "tool"):
        raise invalid("messages", f"a {role} message needs content")
    if extras.get("tool_calls") and role != "assistant":
        raise invalid("messages", f"a {role} message can't have tool calls")
    message = {"role": role, "content": content or ""}
    return message | {name: value for name, value in extras.items() if value}


def template_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """Templates take the arguments as an object, and most APIs carry them as text."""
    if isinstance(arguments, str):
        arguments = _parsed(arguments if arguments.strip() else "{}")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def arguments_text(arguments: str | Json) -> str:
    if isinstance(arguments, _ParsedArguments):
        return arguments._text
    return arguments if isinstance(arguments, str) else dump(arguments)


def _parsed(text: str) -> str | Json:
    """Text that is no JSON object stays text. The model may have written it, and must go on."""
    try:
        arguments = _ParsedArguments(limits.load_object(text, "messages"))
    except RequestError:
        return text
    arguments._text = text
    return arguments
