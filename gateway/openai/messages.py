"""The fields of a body that make a chat: its messages, its tools, and how it is rendered."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from pdmesh.errors import invalid
from pdmesh.openai_shapes import (
    RequestMessage,
    ToolChoice,
    ToolSpec,
    Unsupported,
    read_tool_choice,
)

from ..request import Chat, Json, Tool, Tools
from ..text.messages import template_call, template_message

DEFAULT_EFFORT = "medium"

Messages = Annotated[list[RequestMessage], Field(min_length=1, fail_fast=True)]


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class ThinkingSwitch(StrictModel):
    """Other servers' ways to say `reasoning_effort`: a boolean, an effort, or an object."""

    effort: str | None = None
    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    summary: object = None
    """The whole thought is returned, whatever summary is asked for."""
    exclude: Unsupported = None

    @model_validator(mode="before")
    @classmethod
    def _as_object(cls, value: object) -> object:
        match value:
            case bool():
                return {"enabled": value}
            case str():
                return {"effort": value}
            case dict():
                return value
        raise ValueError("must be a boolean, an effort or an object")

    def to_effort(self) -> str | None:
        if self.enabled is False or self.type == "disabled":
            return "none"
        return self.effort or (DEFAULT_EFFORT if self.enabled or self.type else None)


class ChatFields(StrictModel):
    tools: Annotated[list[ToolSpec], Field(fail_fast=True)] = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, PlainValidator(read_tool_choice)] = ToolChoice()
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    reasoning: ThinkingSwitch | None = None
    thinking: ThinkingSwitch | None = None
    think: ThinkingSwitch | None = None
    enable_thinking: ThinkingSwitch | None = None

    def to_chat(self, messages: Sequence[RequestMessage]) -> Chat:
        return Chat(
            [_for_template(message) for message in messages],
            self._tools(),
            self.chat_template_kwargs,
            adds_generation_prompt=self.add_generation_prompt,
            continues_final_message=self.continue_final_message or bool(messages[-1].prefix),
            reasoning_effort=self._effort(),
        )

    def _tools(self) -> Tools:
        offered = [
            Tool(each.name, each.description, each.parameters, bool(each.strict), each.written_keys)
            for each in (spec.function for spec in self.tools)
        ]
        choice = self.tool_choice
        return Tools(offered, choice.mode, choice.named, self.parallel_tool_calls, choice.allowed)

    def _effort(self) -> str | None:
        """The first field that has an effort decides, and all must agree on whether to think."""
        switches = (self.reasoning, self.thinking, self.think, self.enable_thinking)
        given = [self.reasoning_effort, *(switch.to_effort() for switch in switches if switch)]
        efforts = [effort for effort in given if effort is not None]
        if "none" in efforts and len(set(efforts)) > 1:
            raise invalid("reasoning_effort", "one field turns thinking on, and another off")
        return efforts[0] if efforts else None


def _for_template(message: RequestMessage) -> Json:
    calls = [
        template_call(call.id or "", call.function.name, call.function.arguments)
        for call in message.tool_calls or []
    ]
    return template_message(
        message.role,
        message.text,
        name=message.author,
        reasoning_content=message.thought,
        tool_calls=calls,
        tool_call_id=message.tool_call_id,
    )
