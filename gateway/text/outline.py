"""Finds what a template leaves out of a conversation, by rendering tags in place of its texts.

The prompt itself can't tell that, since templates trim, escape and cut what they do show.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..request import Json
from .conversation import THOUGHT, Conversation

TAG = re.compile(r"pdmesh\d+x")
PARAMETER = "pdmesh_parameter"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "Text"}}}
MAX_ROUNDS_OF_ONE_SHAPE = 2


class Outline:
    def __init__(self, conversation: Conversation, has_thoughts: bool = False) -> None:
        """Templates drop earlier thoughts on purpose, so by default those aren't looked for."""
        self._has_thoughts = has_thoughts
        self._parts: dict[str, str] = {}
        """For each tag, what it stands for."""
        messages = [self._message(at, each) for at, each in _without_repeats(conversation.messages)]
        tools = [self._tool(tool) for tool in (conversation.tools or [])[:1]]
        self.conversation = replace(conversation, messages=messages, tools=tools or None)

    def missing_from(self, prompt: str) -> str | None:
        """Names the first part that a prompt for the outline lacks."""
        if f"'{PARAMETER}':" in prompt:  # The template has printed an object as Python does.
            return "the JSON of a call's arguments"
        shown = set(TAG.findall(prompt))
        return next((part for tag, part in self._parts.items() if tag not in shown), None)

    def _tag(self, part: str) -> str:
        tag = f"pdmesh{len(self._parts)}x"
        self._parts[tag] = part
        return tag

    def _message(self, index: int, message: Json) -> Json:
        where = f"message {index} ({message['role']})"
        message = dict(message)
        if message["content"].strip():
            message["content"] = self._tag(f"the text of {where}")
        if THOUGHT in message:
            message[THOUGHT] = self._tag(f"the thought of {where}") if self._has_thoughts else "Hm."
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [self._call(call, f"a call of {where}") for call in calls]
        return message

    def _call(self, call: Json, part: str) -> Json:
        value = self._tag(part)
        is_malformed = isinstance(call["function"]["arguments"], str)
        arguments = value if is_malformed else {PARAMETER: value}
        return call | {"function": {"name": self._tag(part), "arguments": arguments}}

    def _tool(self, tool: Json) -> Json:
        """One small tool stands for all of them."""
        function = tool["function"] | {"name": self._tag("the tools")}
        if "parameters" in function:
            function["parameters"] = SCHEMA
        return tool | {"function": function}


def _without_repeats(messages: Sequence[Json]) -> Iterator[tuple[int, Json]]:
    """Yields messages with their indices, and skips rounds that have the shape of earlier ones.

    A round begins at a user's message. The last is always kept, since templates treat it apart.
    """
    starts = [at for at, each in enumerate(messages) if at == 0 or each["role"] == "user"]
    seen: Counter[tuple[object, ...]] = Counter()
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        shape = tuple(map(_shape, messages[start:end]))
        seen[shape] += 1
        if seen[shape] <= MAX_ROUNDS_OF_ONE_SHAPE or end == len(messages):
            yield from enumerate(messages[start:end], start)


def _shape(message: Json) -> object:
    calls = message.get("tool_calls", ())
    argument_types = tuple(type(call["function"]["arguments"]) for call in calls)
    return message["role"], bool(message["content"].strip()), tuple(message), argument_types
