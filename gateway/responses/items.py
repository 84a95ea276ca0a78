"""Turns a request's input items into a chat's messages.

Clients send output items back with ids, statuses and fields of their own, which are ignored.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, field_validator

from pdmesh.errors import invalid

from ..http.bodies import validate
from ..limits import MAX_QUOTED_CHARACTERS
from ..request import Json
from ..text.messages import template_call, template_message
from .tools import qualified_name

TEXT_KEYS = {
    "input_text": "text",
    "output_text": "text",
    "summary_text": "text",
    "reasoning_text": "text",
    "text": "text",
    "refusal": "refusal",
}
"""For each type of part that holds text, the key that the text is under."""


def _part_text(part: object) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if not (isinstance(part, dict) and isinstance(kind, str)):
        raise ValueError("each part must be an object with a type, such as input_text")
    if kind not in TEXT_KEYS:
        raise ValueError(
            f"a part of type {kind[:MAX_QUOTED_CHARACTERS]} is not supported, since pdmesh takes "
            "no images, audio or files; send their content as input_text"
        )
    text = part.get(TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise ValueError(f"a part of type {kind} needs a string as its {TEXT_KEYS[kind]}")
    return text


def _join_parts(value: object) -> object:
    return "\n".join(map(_part_text, value)) if isinstance(value, list) else value


Text = Annotated[str, BeforeValidator(_join_parts)]
"""A string, or a list of parts that hold text."""


class Message(BaseModel, strict=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text
    tool_calls: object = None

    @field_validator("tool_calls")
    @classmethod
    def _no_calls(cls, value: object) -> None:
        """A message from a chat completion would otherwise lose its calls without a word."""
        if value:
            raise ValueError("this API takes each call as a function_call item")


class FunctionCall(BaseModel, strict=True):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""

    def for_template(self) -> Json:
        name = qualified_name(self.namespace, self.name)
        return template_call(self.call_id, name, self.arguments)


class FunctionCallOutput(BaseModel, strict=True):
    call_id: str
    output: Text


class Reasoning(BaseModel, strict=True):
    content: Text | None = None
    summary: Text | None = None

    @property
    def text(self) -> str:
        return self.content or self.summary or ""


Item = Message | FunctionCall | FunctionCallOutput | Reasoning
ITEM_TYPES: dict[str, type[Item]] = {
    "message": Message,
    "function_call": FunctionCall,
    "function_call_output": FunctionCallOutput,
    "reasoning": Reasoning,
}


def to_messages(given: Sequence[Json], keeps_old_thoughts: bool = True) -> list[Json]:
    """An old thought is one from before the user's last message."""
    items = [_read_item(item, f"input[{index}]") for index, item in enumerate(given)]
    if not keeps_old_thoughts:
        items = _without_old_thoughts(items)
    # A thought that is only encrypted comes from another server, and no model here can read it.
    items = [item for item in items if not isinstance(item, Reasoning) or item.text]
    messages = []
    for is_assistant, group in groupby(items, lambda item: _role(item) == "assistant"):
        if is_assistant:
            messages.append(_assistant_message(list(group)))
        else:
            messages += map(_other_message, group)
    return messages


def _read_item(item: Json, path: str) -> Item:
    kind = item.get("type") or ("item_reference" if set(item) - {"type"} == {"id"} else "message")
    if isinstance(kind, str) and kind in ITEM_TYPES:
        return validate(ITEM_TYPES[kind], item, path)
    if kind == "item_reference":
        reason = "item_reference is not supported, since nothing is stored; send the item itself"
        raise invalid(path, f"{reason}, as most clients do with store set to false")
    found = kind[:MAX_QUOTED_CHARACTERS] if isinstance(kind, str) else "this type"
    raise invalid(f"{path}.type", f"{found} is not supported; send {', '.join(ITEM_TYPES)}")


def _role(item: Item) -> str:
    if isinstance(item, Message):
        return item.role
    return "tool" if isinstance(item, FunctionCallOutput) else "assistant"


def _without_old_thoughts(items: list[Item]) -> list[Item]:
    start = max((index for index, item in enumerate(items) if _role(item) == "user"), default=0)
    return [item for item in items[:start] if not isinstance(item, Reasoning)] + items[start:]


def _assistant_message(turn: list[Item]) -> Json:
    """The model wrote all the items of a turn as one message, and so it is shown them."""
    texts = [item.content for item in turn if isinstance(item, Message) and item.content]
    return template_message(
        "assistant",
        "\n".join(texts),
        reasoning_content="\n".join(item.text for item in turn if isinstance(item, Reasoning)),
        tool_calls=[item.for_template() for item in turn if isinstance(item, FunctionCall)],
    )


def _other_message(item: Item) -> Json:
    if isinstance(item, FunctionCallOutput):
        return template_message("tool", item.output, tool_call_id=item.call_id)
    assert isinstance(item, Message)
    return template_message(item.role, item.content)
