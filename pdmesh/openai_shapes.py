"""OpenAI's shapes for messages, tools and response formats. The client and the gateway read them.

A validator's ValueError is worded to follow the name of the field at fault.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

Json = dict[str, Any]
THOUGHT_PART_TYPES = ("thinking", "reasoning")


def _refuse_if_set(value: object) -> object:
    if value:
        raise ValueError("this parameter is not supported")
    return value


Unsupported = Annotated[object, AfterValidator(_refuse_if_set)]
"""A field that is accepted only while it is null, false or empty."""


class _Closed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _ToolHints(_Closed):
    cache_control: object = None
    """Every prefix is cached without being asked for."""
    defer_loading: Unsupported = None


class FunctionSpec(_ToolHints):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    _written_keys: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_order(cls, value: object, handler: ModelWrapValidatorHandler[Self]) -> Self:
        spec = handler(value)
        if isinstance(value, dict):
            spec._written_keys = tuple(key for key in value if value[key] is not None)
        return spec

    @property
    def written_keys(self) -> tuple[str, ...]:
        return self._written_keys


class ToolSpec(_ToolHints):
    type: Literal["function"] = "function"
    function: FunctionSpec


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"
    named: str | None = None
    allowed: frozenset[str] | None = None


def read_tool_choice(value: object) -> ToolChoice:
    match value:
        case str(mode):
            return ToolChoice(mode)
        case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": [*tools]}}:
            return ToolChoice(mode, allowed=frozenset(map(_chosen_name, tools)))
    return ToolChoice("required", named=_chosen_name(value))


def _chosen_name(choice: object) -> str:
    match choice:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError(
        'must be none, auto, required, {"type": "function", "function": {"name": ...}}, '
        "or allowed_tools with a mode and a list of such functions"
    )


class NamedSchema(_Closed):
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")
    """llama-server and SGLang take a schema here too."""

    @model_validator(mode="after")
    def _schema_fits_the_type(self) -> Self:
        if self.schema_ is None:
            if (self.type == "json_schema") != (self.json_schema is not None):
                raise ValueError("json_schema goes with the type json_schema")
        elif self.type == "text" or self.json_schema:
            raise ValueError("schema goes with a JSON type, in place of json_schema")
        return self

    @property
    def answer_schema(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.schema_ or {}
        if self.type == "json_object":
            return self.schema_ or {"type": "object"}
        return self.schema_

    @property
    def is_strict(self) -> bool:
        return bool(self.json_schema and self.json_schema.strict)


def _read_arguments(value: object) -> str | Json:
    if not isinstance(value, str | dict | None):
        raise ValueError("must be a JSON object, or its text")
    return value or ""


class FunctionCall(BaseModel, strict=True):
    name: str
    arguments: Annotated[str | Json, PlainValidator(_read_arguments)] = ""


class MessageToolCall(BaseModel, strict=True):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


@dataclass(frozen=True, slots=True)
class Content:
    text: str | None = None
    thought: str = ""


def _read_content(value: object, info: ValidationInfo) -> Content:
    if isinstance(value, str | None):
        return Content(value)
    if not isinstance(value, list | tuple):
        raise ValueError("must be text, or a list of parts")
    texts = []
    thoughts = []
    for part in value:
        if isinstance(part, dict) and part.get("type") in THOUGHT_PART_TYPES:
            thoughts.append(_thought_of(part))
        else:
            texts.append(_text_of(part))
    if thoughts and info.data.get("role") != "assistant":
        raise ValueError("only an assistant message may have a thinking part")
    return Content("\n".join(texts), "\n".join(thoughts))


def _text_of(part: object) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise ValueError(
        "only parts of type text or thinking are supported; pdmesh takes no images, audio or video"
    )


def _thought_of(part: Json) -> str:
    match part:
        case {"thinking": str(text)} | {"reasoning": str(text)} | {"text": str(text)}:
            return text
        case {"thinking": [*pieces]}:  # Mistral's thought is a list of text parts.
            return "".join(map(_text_of, pieces))
    raise ValueError("a thinking part must have its text in thinking")


class RequestMessage(BaseModel, strict=True):
    """Clients send replies back with fields of their own, so unknown fields are ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Content, PlainValidator(_read_content)] = Content()
    name: str | None = None
    tool_calls: Annotated[list[MessageToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    """This is Ollama's `name` in a tool's result."""
    refusal: str | None = None
    prefix: bool | None = None
    """With this, DeepSeek's and Mistral's clients ask for the message to be continued."""
    # Servers name an earlier thought differently, and some clients send it under several names.
    reasoning_content: str | None = None
    reasoning: object = None
    thinking: object = None

    function_call: Unsupported = None
    audio: Unsupported = None
    images: Unsupported = None
    tools: Unsupported = None
    task: Unsupported = None

    @property
    def text(self) -> str | None:
        text = self.content.text
        return self.refusal if self.refusal and not text else text

    @property
    def thought(self) -> str:
        given = (self.reasoning_content, self.reasoning, self.thinking, self.content.thought)
        return next((each for each in given if each and isinstance(each, str)), "")

    @property
    def author(self) -> str | None:
        return self.name or self.tool_name
