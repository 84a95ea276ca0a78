"""Reads OpenAI request bodies. What would change the answer and isn't supported is refused."""

import uuid
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator

from pdmesh.errors import invalid
from pdmesh.openai_shapes import Unsupported
from pdmesh.sampling.params import MAX_LOGPROBS, SamplingParams

from ..http.bodies import validate
from ..limits import Data, load_object
from ..request import Prompt, Request
from ..sampling_defaults import SamplingDefaults
from .constraints import ConstraintFields
from .dialects import ANY, CHAT_ONLY, HARMLESS, HarmlessValues, in_own_fields
from .messages import ChatFields, Messages, StrictModel

MAX_TOKEN_ID_DIGITS = 9
WHOLE_CONTEXT = -1
"""llama-server and Ollama write this for a count of tokens that has no limit."""

Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]


class Body(StrictModel):
    harmless: ClassVar[HarmlessValues] = HARMLESS

    model: str | None = None

    @classmethod
    def parse(cls, data: Data) -> Self:
        return validate(cls, in_own_fields(load_object(data), cls.model_fields, cls.harmless))


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None
    """OpenAI pads its events with this. The padding is no part of an answer."""
    include_internal_content: Unsupported = None


class GenerateBody(Body, ConstraintFields):
    """The fields that completions and chat share. Factories cost less than copied defaults."""

    id_prefix: ClassVar[str]

    n: int = 1
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: Annotated[int, Field(lt=2**32)] = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int = WHOLE_CONTEXT
    logit_bias: dict[str, float] = Field(default_factory=dict)
    seed: int | None = None
    stop: Annotated[list[str], Field(fail_fast=True)] = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    stream_interval: int | None = None
    return_token_ids: bool = False
    cache_salt: str = ""
    priority: int = 0

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many_stops(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _empty_list_is_no_bias(cls, value: object) -> object:
        return {} if value == [] else value

    def to_request(self, defaults: SamplingDefaults) -> Request:
        raise NotImplementedError

    def _request(self, sampling: SamplingParams, **route_fields: Any) -> Request:
        """`route_fields` are the fields of `Request` in which completions and chat differ."""
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "only the value of n is supported")
        max_tokens_field, max_tokens = self._max_tokens()
        constraint_field, constraint = self.to_constraint()
        return Request(
            id=f"{self.id_prefix}-{uuid.uuid4().hex}",
            model=self.model,
            sampling=sampling,
            has_own_seed=self.seed is not None,
            n=self.n,
            max_tokens=None if max_tokens == WHOLE_CONTEXT else max_tokens,
            max_tokens_field=max_tokens_field,
            min_tokens=self.min_tokens,
            stop=list(filter(None, self.stop)),
            stop_token_ids=self.stop_token_ids,
            includes_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            adds_special_tokens=self.add_special_tokens,
            skips_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            priority=self.priority,
            constraint=constraint,
            constraint_field=constraint_field,
            stream_interval=self.stream_interval,
            wants_running_usage=bool(self.stream and self.stream_options.continuous_usage_stats),
            **route_fields,
        )

    def _max_tokens(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return "max_tokens", self.max_tokens
        return "max_completion_tokens", self.max_completion_tokens

    def _sampling(self, defaults: SamplingDefaults, logprobs: int | None) -> SamplingParams:
        if not all(map(_is_token_id, self.logit_bias)):
            raise invalid("logit_bias", "each key must be a token id")
        sampling = defaults.complete(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            logprobs=logprobs,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(key): bias for key, bias in self.logit_bias.items()},
        )
        if sampling.has_penalty and self.repeat_last_n != WHOLE_CONTEXT:
            raise invalid("repeat_last_n", "penalties count every token, so it must be -1")
        return sampling


def _is_token_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= MAX_TOKEN_ID_DIGITS


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class CompletionBody(GenerateBody):
    id_prefix = "cmpl"
    harmless: ClassVar[HarmlessValues] = {**HARMLESS, **CHAT_ONLY}

    prompt: list[Any]
    max_tokens: int = 16
    logprobs: Logprobs | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, value: object) -> object:
        prompts = [value] if _is_prompt(value) else value
        if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
            raise ValueError("must be text or a list of token ids, or a list of those")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_no_logprobs(cls, value: object) -> object:
        return None if value is False else value

    def to_request(self, defaults: SamplingDefaults) -> Request:
        sampling = self._sampling(defaults, self.logprobs)
        return self._request(sampling, prompts=self.prompt, echo=self.echo)


class ChatBody(GenerateBody, ChatFields):
    id_prefix = "chatcmpl"

    messages: Messages
    logprobs: bool = False
    top_logprobs: Logprobs = 0
    echo: Unsupported = None

    def to_request(self, defaults: SamplingDefaults) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        sampling = self._sampling(defaults, self.top_logprobs if self.logprobs else None)
        chat = self.to_chat(self.messages)
        return self._request(sampling, prompts=[chat], prompt_field="messages")


class TokenizerBody(Body):
    """A client may send a whole request's body. Its sampling fields can't change the tokens."""

    harmless: ClassVar[HarmlessValues] = {
        **HARMLESS,
        **dict.fromkeys([*GenerateBody.model_fields, "logprobs", "top_logprobs", "echo"], ANY),
    }


class TokenizeBody(TokenizerBody, ChatFields):
    prompt: str | None = None
    content: str | None = None
    """This is llama-server's `prompt`, to which it adds no special tokens unless asked."""
    messages: Messages | None = None
    add_special_tokens: bool | None = None

    def to_prompt(self) -> tuple[Prompt, str]:
        """Returns the prompt, and the name of the field that it came in."""
        needs_chat = self.tools or self.chat_template_kwargs or self.continue_final_message
        match self.prompt, self.content, self.messages:
            case str(text), None, None if not needs_chat:
                return text, "prompt"
            case None, str(text), None if not needs_chat:
                return text, "content"
            case None, None, list(messages):
                return self.to_chat(messages), "messages"
        raise invalid("prompt", "send either a prompt, or messages with any tools")

    @property
    def adds_special_tokens(self) -> bool | None:
        return self.add_special_tokens if self.content is None else bool(self.add_special_tokens)


class DetokenizeBody(TokenizerBody):
    tokens: TokenIds
    skip_special_tokens: bool = False
