"""Reads OpenAI request bodies. What would change the answer and isn't supported is refused."""

import uuid
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from pdmesh.errors import invalid
from pdmesh.sampling.params import MAX_LOGPROBS

from ..http.bodies import UNSUPPORTED, validate
from ..limits import Data, load_object
from ..request import Chat, Json, JsonSchema, Prompt, Request, Tools
from ..sampling_defaults import SamplingDefaults
from .messages import NamedToolChoice, RequestMessage, StrictModel, ToolSpec

NO_EFFECT_ON_THE_ANSWER = {
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}

# These parameters are unsupported. Each is accepted at the one value at which it does nothing.
NEUTRAL_VALUES: dict[str, object] = {"suffix": "", "store": False, "modalities": ["text"]}
MAX_TOKEN_ID_DIGITS = 9

Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Messages = Annotated[list[RequestMessage], Field(min_length=1, fail_fast=True)]
ToolSpecs = Annotated[list[ToolSpec], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = None

    @classmethod
    def parse(cls, data: Data) -> Self:
        # In OpenAI's API, null means the default.
        body = {
            name: value
            for name, value in load_object(data).items()
            if value is not None and name not in NO_EFFECT_ON_THE_ANSWER
        }
        for name in NEUTRAL_VALUES.keys() & body.keys():
            if body.pop(name) != NEUTRAL_VALUES[name]:
                raise invalid(name, UNSUPPORTED)
        return validate(cls, body)


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(StrictModel):
    name: str | None = None
    description: str | None = None
    schema_: Json = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def to_constraint(self) -> JsonSchema | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid("response_format", "json_schema goes with the type json_schema")
        if self.json_schema:
            return JsonSchema(self.json_schema.schema_, bool(self.json_schema.strict))
        return JsonSchema({"type": "object"}) if self.type == "json_object" else None


class GenerateBody(Body):
    """The fields that completions and chat share. Factories cost less than copied defaults."""

    id_prefix: ClassVar[str]

    n: int = 1
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[str, float] = Field(default_factory=dict)
    seed: int | None = None
    stop: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    stream_interval: int | None = None
    stop_token_ids: TokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    return_token_ids: bool = False
    cache_salt: str = ""
    priority: int = 0

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many_stops(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def to_request(self, defaults: SamplingDefaults) -> Request:
        raise NotImplementedError

    def _request(
        self, defaults: SamplingDefaults, logprobs: int | None, **route_fields: Any
    ) -> Request:
        """`route_fields` are the fields of `Request` in which completions and chat differ."""
        if not all(map(_is_token_id, self.logit_bias)):
            raise invalid("logit_bias", "each key must be a token id")
        sampling = defaults.complete(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            seed=self.seed,
            logprobs=logprobs,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
        )
        return Request(
            id=f"{self.id_prefix}-{uuid.uuid4().hex}",
            model=self.model,
            sampling=sampling,
            has_own_seed=self.seed is not None,
            n=self.n,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
            constraint=self.response_format.to_constraint() if self.response_format else None,
            stream_interval=self.stream_interval,
            wants_running_usage=bool(self.stream and self.stream_options.continuous_usage_stats),
            **route_fields,
        )


def _is_token_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= MAX_TOKEN_ID_DIGITS


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class CompletionBody(GenerateBody):
    id_prefix = "cmpl"

    prompt: list[Any]
    max_tokens: int = 16
    logprobs: Logprobs | None = None
    echo: bool = False
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, value: object) -> object:
        prompts = [value] if _is_prompt(value) else value
        if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
            raise ValueError("must be text or a list of token ids, or a list of those")
        return prompts

    def to_request(self, defaults: SamplingDefaults) -> Request:
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "only the value of n is supported")
        return self._request(
            defaults, self.logprobs, prompts=self.prompt, max_tokens=self.max_tokens, echo=self.echo
        )


class ChatBody(GenerateBody):
    id_prefix = "chatcmpl"

    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Logprobs = 0
    tools: ToolSpecs = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)

    def to_request(self, defaults: SamplingDefaults) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if self.max_completion_tokens is None:
            max_tokens = self.max_tokens
            max_tokens_field = "max_tokens"
        else:
            max_tokens = self.max_completion_tokens
            max_tokens_field = "max_completion_tokens"
        messages = [message.for_template() for message in self.messages]
        return self._request(
            defaults,
            self.top_logprobs if self.logprobs else None,
            prompts=[Chat(messages, self._tools(), self.chat_template_kwargs)],
            prompt_field="messages",
            max_tokens=max_tokens,
            max_tokens_field=max_tokens_field,
        )

    def _tools(self) -> Tools:
        offered = [spec.to_tool() for spec in self.tools]
        if isinstance(self.tool_choice, str):
            return Tools(offered, self.tool_choice, None, self.parallel_tool_calls)
        try:
            named = NamedToolChoice.model_validate(self.tool_choice).function.name
        except ValidationError:
            raise invalid("tool_choice", "must be none, auto, required, or one function") from None
        return Tools(offered, "required", named, self.parallel_tool_calls)


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: ToolSpecs = []
    chat_template_kwargs: Json = {}

    def to_prompt(self) -> tuple[Prompt, str]:
        """Returns the prompt, and the name of the field that it came in."""
        has_chat_fields = self.messages or self.tools or self.chat_template_kwargs
        if self.prompt is not None and not has_chat_fields:
            return self.prompt, "prompt"
        if self.messages is None or self.prompt is not None:
            raise invalid("prompt", "send either a prompt, or messages with any tools")
        tools = Tools([spec.to_tool() for spec in self.tools])
        messages = [message.for_template() for message in self.messages]
        return Chat(messages, tools, self.chat_template_kwargs), "messages"


class DetokenizeBody(Body):
    tokens: TokenIds
