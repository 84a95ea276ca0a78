"""Reads the body of a request. What would change the answer and isn't supported is refused."""

import re
import uuid
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator

from pdmesh.errors import invalid
from pdmesh.sampling.params import MAX_LOGPROBS

from ..http.bodies import validate
from ..limits import Data, load_object
from ..request import Chat, Json, JsonSchema, Request
from ..sampling_defaults import SamplingDefaults
from ..text.messages import template_message
from .items import to_messages
from .tools import Objects, OfferedTools

NO_EFFECT_ON_THE_ANSWER = {
    "access_programs",
    "client_metadata",
    "max_tool_calls",  # It counts only the calls of built-in tools.
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "store",
    "user",
}
SEND_THE_CONVERSATION = "send the whole conversation as input, with the earlier output items"
UNSUPPORTED_UNLESS_EMPTY = {
    "previous_response_id": f"nothing is stored; {SEND_THE_CONVERSATION}",
    "conversation": f"nothing is stored; {SEND_THE_CONVERSATION}",
    "background": "nothing is stored; keep the connection open, and set stream for a long answer",
    "prompt": "no prompt templates are stored; send the text as instructions or input",
    "context_management": "pdmesh doesn't compact a conversation; shorten input in the client",
    "moderation": "pdmesh has no moderation model; leave it out",
}
TOKEN_ID = re.compile("[0-9]{1,9}")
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


class Options(BaseModel, strict=True, extra="forbid"):
    """A body, or an object within one."""


class TextFormat(Options):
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
        return JsonSchema({"type": "object"}) if self.type == "json_object" else None

    def echo(self) -> Json:
        if self.schema_ is None:
            return {"type": self.type}
        return {
            "type": self.type,
            "name": self.name or "response",
            "schema": self.schema_,
            "strict": bool(self.strict),
        }


class TextOptions(Options):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Options):
    effort: str | None = None
    summary: Summary | None = None
    generate_summary: Summary | None = None
    """This is the older name of `summary`."""
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class StreamOptions(Options):
    """Every stream ends with its usage, no event is padded, and a summary streams as it comes."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    reasoning_summary_delivery: str | None = None


class ResponsesBody(Options):
    model: str | None = None
    input: Objects = Field(default_factory=list)
    instructions: str | None = None
    tools: Objects = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    include: Annotated[list[Include], Field(fail_fast=True)] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    truncation: Literal["disabled", "auto"] = "disabled"
    stream: bool = False
    stream_options: StreamOptions | None = None
    # OpenAI's API lacks the rest, which mean what they do in a chat completion.
    seed: int | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = Field(default_factory=dict)
    min_tokens: int = 0
    stop: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)
    cache_salt: str = ""
    priority: int = 0

    @classmethod
    def parse(cls, data: Data) -> Self:
        # In OpenAI's API, null means the default.
        body = {
            name: value
            for name, value in load_object(data).items()
            if value is not None and name not in NO_EFFECT_ON_THE_ANSWER
        }
        for name, remedy in UNSUPPORTED_UNLESS_EMPTY.items():
            if body.pop(name, None):
                raise invalid(name, f"it is not supported, since {remedy}")
        if "messages" in body:
            raise invalid("input", "send it in place of messages, or use /v1/chat/completions")
        return validate(cls, body)

    @field_validator("input", mode="before")
    @classmethod
    def _text_or_items(cls, value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError("must be a string or a list of items")
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many_stops(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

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
        if not all(map(TOKEN_ID.fullmatch, self.logit_bias)):
            raise invalid("logit_bias", "each key must be a token id")
        wants_logprobs = self.top_logprobs > 0 or LOGPROBS in self.include
        sampling = defaults.complete(
            seed=self.seed,
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
            logprobs=self.top_logprobs if wants_logprobs else None,
        )
        return Request(
            id=f"resp_{uuid.uuid4().hex}",
            model=self.model,
            prompts=[self.to_chat()],
            sampling=sampling,
            has_own_seed=self.seed is not None,
            max_tokens=self.max_output_tokens,
            min_tokens=self.min_tokens,
            stop=list(filter(None, self.stop)),
            stop_token_ids=self.stop_token_ids,
            includes_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skips_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            constraint=self.text.format.to_constraint() if self.text.format else None,
            priority=self.priority,
            prompt_field="input",
            max_tokens_field="max_output_tokens",
            constraint_field="text.format",
        )

    def echo(self) -> Json:
        """Returns the fields that a reply repeats, apart from those of sampling."""
        text_format = self.text.format.echo() if self.text.format else {"type": "text"}
        return {
            "instructions": self.instructions,
            "tools": self.offered_tools.echo,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": text_format},
            "reasoning": {"effort": self.reasoning.effort, "summary": self.summary},
            "max_output_tokens": self.max_output_tokens,
            "top_logprobs": self.top_logprobs,
            "metadata": self.metadata,
        }
