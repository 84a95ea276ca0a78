"""Builds a chat's messages in the form that chat templates expect, for every client API."""

from pdmesh.errors import invalid

from .. import limits
from ..request import Json

ROLES = ("system", "developer", "user", "assistant", "tool")


def template_message(role: str, content: str | None, **extras: object) -> Json:
    """The extras are `name`, `reasoning_content`, `tool_calls` and `tool_call_id`, if not empty."""
    if role not in ROLES:
        raise invalid("messages", "a role must be system, developer, user, assistant or tool")
    if content is None and role != "assistant":
        raise invalid("messages", f"a {role} message needs content")
    message = {"role": role, "content": content or ""}
    return message | {name: value for name, value in extras.items() if value}


def template_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """Templates take the arguments as an object, and most APIs carry them as text."""
    if isinstance(arguments, str):
        arguments = limits.load_object(arguments or "{}", "messages")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
