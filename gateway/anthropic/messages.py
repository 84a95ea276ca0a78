"""Turns a request's system prompt and messages into the messages that chat templates expect."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from ..request import Json
from ..text.messages import template_call, template_message
from .content import (
    AssistantContent,
    Block,
    Text,
    Texts,
    Thinking,
    ToolReference,
    ToolResult,
    ToolUse,
    UserContent,
    joined,
)
from .schema import BodyPart

BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code begins its system prompt with such a line, which is meant for Anthropic's servers.

The line differs in each request, so with it no prompt would be found in a prefix cache.
"""

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class EffortConfig(BodyPart):
    effort: Effort | None = None


class UserMessage(BodyPart, extra="ignore"):
    content: UserContent


class AssistantMessage(BodyPart, extra="ignore"):
    content: AssistantContent


class SystemMessage(BodyPart, extra="ignore"):
    content: Texts = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig | None = None


AnyMessage = UserMessage | AssistantMessage | SystemMessage
ROLES: dict[str, type[AnyMessage]] = {
    "user": UserMessage,
    "assistant": AssistantMessage,
    "system": SystemMessage,
}


def _validate_message(message: object) -> AnyMessage:
    role = message.get("role") if isinstance(message, dict) else None
    if not (isinstance(role, str) and role in ROLES):
        raise ValueError("must be an object whose role is user, assistant or system")
    return ROLES[role].model_validate(message)


Message = Annotated[AnyMessage, PlainValidator(_validate_message)]


def for_template(system: Sequence[Text], messages: Sequence[AnyMessage]) -> list[Json]:
    """Consecutive messages of one role are one turn, as they are to Anthropic."""
    opening = SystemMessage.model_construct(content=list(map(_without_billing_header, system)))
    shown: list[Json] = []
    for kind, turn in groupby(_not_cleared([opening, *messages]), type):
        blocks = [block for message in turn for block in message.content]
        if kind is UserMessage:
            shown += _user_turn(blocks)
        elif kind is AssistantMessage:
            shown.append(_assistant_turn(blocks))
        elif text := _text_of(blocks):
            shown.append(template_message("system", text))
    return shown


def latest_effort(messages: Sequence[AnyMessage]) -> Effort | None:
    """Returns the effort that the conversation's system messages have last asked for."""
    configs = (each.output_config for each in reversed(messages) if isinstance(each, SystemMessage))
    return next((config.effort for config in configs if config and config.effort), None)


def referenced_tools(messages: Sequence[AnyMessage]) -> set[str]:
    """Returns the names of the tools that the conversation's results have loaded."""
    blocks = (block for message in messages for block in message.content)
    parts = (part for block in blocks if isinstance(block, ToolResult) for part in block.content)
    return {part.tool_name for part in parts if isinstance(part, ToolReference)}


def _without_billing_header(block: Text) -> Text:
    is_header = block.text.startswith(BILLING_HEADER)
    return Text(text=block.text.partition("\n")[2]) if is_header else block


def _not_cleared(messages: Sequence[AnyMessage]) -> Iterator[AnyMessage]:
    """Leaves out the system messages that have no text, or that a later user message clears."""
    users = (index for index, message in enumerate(messages) if isinstance(message, UserMessage))
    last_user = max(users, default=0)
    for index, message in enumerate(messages):
        if isinstance(message, SystemMessage):
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            if is_cleared or not message.content:
                continue
        yield message


def _user_turn(blocks: Sequence[Block]) -> list[Json]:
    """Each result is a message of its own. Templates expect them straight after their calls."""
    turn = [
        template_message("tool", block.text, tool_call_id=block.tool_use_id)
        for block in blocks
        if isinstance(block, ToolResult)
    ]
    text = _text_of(blocks)
    if text or not turn:
        turn.append(template_message("user", text))
    return turn


def _assistant_turn(blocks: Sequence[Block]) -> Json:
    thought = joined([block.thinking for block in blocks if isinstance(block, Thinking)])
    calls = [
        template_call(block.id, block.name, block.input)
        for block in blocks
        if isinstance(block, ToolUse)
    ]
    text = _text_of(blocks)
    return template_message("assistant", text, reasoning_content=thought, tool_calls=calls)


def _text_of(blocks: Sequence[Block]) -> str:
    return joined([block.text for block in blocks if isinstance(block, Text)])
