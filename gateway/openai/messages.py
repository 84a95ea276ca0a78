"""The messages and tools of an OpenAI chat request."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from ..request import Json, Tool
from ..text.messages import template_call, template_message


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class FunctionSpec(StrictModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ToolSpec(StrictModel):
    type: Literal["function"]
    function: FunctionSpec

    def to_tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, bool(function.strict))


class NamedToolChoice(StrictModel):
    type: Literal["function"]
    function: FunctionSpec


class FunctionCall(BaseModel, strict=True):
    name: str
    arguments: str = ""


class MessageToolCall(BaseModel, strict=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class RequestMessage(BaseModel, strict=True):
    """Clients send replies back with fields of their own, so unknown fields are ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[MessageToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, value: object) -> object:
        if not isinstance(value, list):
            return value
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
            raise ValueError(
                "only parts of type text are supported; pdmesh takes no images, audio or video"
            )
        return "\n".join(part["text"] for part in value)

    def for_template(self) -> Json:
        calls = [
            template_call(call.id, call.function.name, call.function.arguments)
            for call in self.tool_calls or []
        ]
        return template_message(
            self.role,
            self.content,
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
        )
