"""Reads the body of a request. What would change the answer and isn't supported is refused."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from pdmesh.errors import invalid

from ..openai.dialects import ANY, HARMLESS, HarmlessValues
from ..openai.messages import StrictModel
from ..openai.requests import GenerateBody, Logprobs, StreamOptions
from ..request import JSON_OBJECT, Chat, Constraint, Json, JsonSchema, Request
from ..sampling_defaults import SamplingDefaults
from ..text.messages import template_message
from .items import to_messages
from .tools import Objects, OfferedTools

HARMLESS_HERE: HarmlessValues = {
    "access_programs": ANY,
    "client_metadata": ANY,
    "storage_routing": ANY,
    "max_tool_calls": ANY,  # It counts only the calls of built-in tools.
    "enable_response_messages": [False],
    "add_generation_prompt": [True],
    "continue_final_message": [False],
}
OWN_NAMES = {"messages": "input", "reasoning_effort": "reasoning.effort"}
"""This API's names for fields that the rest of the gateway names as a chat completion does."""
SEND_THE_CONVERSATION = "send the whole conversation as input, with the earlier output items"
UNSUPPORTED_UNLESS_EMPTY = {
    "previous_response_id": f"nothing is stored; {SEND_THE_CONVERSATION}",
    "conversation": f"nothing is stored; {SEND_THE_CONVERSATION}",
    "background": "nothing is stored; keep the connection open, and set stream for a long answer",
    "prompt": "no prompt templates are stored; send the text as instructions or input",
    "context_management": "pdmesh doesn't compact a conversation; shorten input in the client",
    "moderation": "pdmesh has no moderation model; leave it out",
}
LOGPROBS = "message.output_text.logprobs"
Include = Literal[
    "message.output_text.logprobs",
    # The rest add to items and fields that no reply has.
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]
Summary = Literal["auto", "concise", "detailed"]


class TextFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None

    def to_constraint(self) -> JsonSchema | None:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise invalid("text.format", "a schema goes with the type json_schema")
        if self.schema_ is not None:
            return JsonSchema(self.schema_, bool(self.strict))
        return JSON_OBJECT if self.type == "json_object" else None

    def echo(self) -> Json:
        if self.schema_ is None:
            return {"type": self.type}
        return {
            "type": self.type,
            "name": self.name or "response",
            "schema": self.schema_,
            "strict": bool(self.strict),
        }


class TextOptions(StrictModel):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(StrictModel):
    effort: str | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None
    """This is the older name of `summary`."""
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class EventOptions(StreamOptions):
    """Every stream has its usage in its last event, and a summary streams as it is written."""

    continuous_usage_stats: Literal[False] | None = None
    reasoning_summary_delivery: str | None = None


class ResponsesBody(GenerateBody):
    """The fields that it inherits mean what they do in a chat completion."""

    id_prefix = "resp"
    harmless: ClassVar[HarmlessValues] = {**HARMLESS, **HARMLESS_HERE}

    input: Objects = Field(default_factory=list)
    instructions: str | None = None
    tools: Objects = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    max_output_tokens: int | None = None
    top_logprobs: Logprobs = 0
    include: Annotated[list[Include], Field(fail_fast=True)] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    truncation: str = "disabled"
    stream_options: EventOptions = Field(default_factory=EventOptions)
    chat_template_kwargs: Json = Field(default_factory=dict)
    n: Literal[1] = 1
    return_token_ids: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_with_remedy(cls, body: Json) -> Json:
        for name, remedy in UNSUPPORTED_UNLESS_EMPTY.items():
            if body.pop(name, None):
                raise invalid(name, f"it is not supported, since {remedy}")
        for name, own_name in OWN_NAMES.items():
            if name in body:
                raise invalid(own_name, f"send it in place of {name}, or use /v1/chat/completions")
        return body

    @field_validator("input", mode="before")
    @classmethod
    def _text_or_items(cls, value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("must be a string or a list of items")
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("truncation")
    @classmethod
    def _no_truncation(cls, value: str) -> str:
        if value != "disabled":
            raise ValueError("only disabled is supported; shorten input in the client")
        return value

    @cached_property
    def offered_tools(self) -> OfferedTools:
        return OfferedTools(self.tools)

    @property
    def summary(self) -> str | None:
        return self.reasoning.summary or self.reasoning.generate_summary

    def to_chat(self) -> Chat:
        messages = to_messages(self.input, self.reasoning.context != "current_turn")
        if self.instructions:
            messages.insert(0, template_message("system", self.instructions))
        if not messages:
            raise invalid("input", "is missing or empty; send a string or a list of items")
        return Chat(
            messages,
            self.offered_tools.choose(self.tool_choice, self.parallel_tool_calls),
            self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            wants_thought_apart=True,
        )

    def to_request(self, defaults: SamplingDefaults) -> Request:
        wants_logprobs = self.top_logprobs > 0 or LOGPROBS in self.include
        if wants_logprobs and self.stream_interval not in (None, 1):
            raise invalid("stream_interval", "it must be 1 in a response with logprobs")
        sampling = self._sampling(defaults, self.top_logprobs if wants_logprobs else None)
        request = self._request(sampling, prompts=[self.to_chat()], prompt_field="input")
        return replace(request, id=request.id.replace("-", "_"))

    def _max_tokens(self) -> tuple[str, int | None]:
        field, max_tokens = super()._max_tokens()
        if self.max_output_tokens is None and max_tokens is not None:
            return field, max_tokens
        return "max_output_tokens", self.max_output_tokens

    def _constraints(self) -> Iterator[tuple[str, Constraint]]:
        if self.text.format and (constraint := self.text.format.to_constraint()):
            yield "text.format", constraint
        yield from super()._constraints()

    def echo(self) -> Json:
        """Returns the fields that a reply repeats, apart from those that a `Request` keeps."""
        text_format = self.text.format.echo() if self.text.format else {"type": "text"}
        return {
            "instructions": self.instructions,
            "tools": self.offered_tools.echo,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": text_format},
            "reasoning": {"effort": self.reasoning.effort, "summary": self.summary},
            "top_logprobs": self.top_logprobs,
            "metadata": self.metadata,
        }
