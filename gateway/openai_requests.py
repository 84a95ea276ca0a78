"""Reads OpenAI request bodies. What would change the answer and isn't supported is refused."""

import uuid
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from pdmesh.engine.sequence import MAX_LOGPROBS, Sampling
from pdmesh.errors import Code, RequestError, invalid

from .generation import Chat, Request, seed_or_random
from .limits import check_shape

NO_EFFECT_ON_THE_ANSWER = {
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
}

# Unsupported parameters, and the values at which they do nothing and so are accepted.
NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}

Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class Body(BaseModel):
    """What completions and chat share. `top_k` and the last four go beyond OpenAI's."""

    model_config = ConfigDict(strict=True, extra="forbid")
    id_prefix: ClassVar[str]

    model: str | None = None
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    seed: int | None = None
    stop: list[str] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    cache_salt: str = ""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            raise RequestError(Code.INVALID, f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise RequestError(Code.INVALID, "the body must be a JSON object")
        check_shape(body)
        # In OpenAI's API, null means the default.
        body = {k: v for k, v in body.items() if v is not None and k not in NO_EFFECT_ON_THE_ANSWER}
        for name in NEUTRAL.keys() & body.keys():
            if body.pop(name) not in NEUTRAL[name]:
                raise invalid(name, f"only {orjson.dumps(NEUTRAL[name][0]).decode()} is supported")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            steps = (
                f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]
            )
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                reason = "this parameter is not supported"
            raise invalid("".join(steps)[1:101], reason[0].lower() + reason[1:]) from None

    def to_request(self) -> Request:
        raise NotImplementedError

    def _request(self, logprobs: int | None, **own: Any) -> Request:
        seed = seed_or_random(self.seed)
        return Request(
            id=f"{self.id_prefix}-{uuid.uuid4().hex}",
            model=self.model,
            sampling=Sampling(self.temperature, max(self.top_k, 0), self.top_p, seed, logprobs),
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            **own,
        )


class CompletionBody(Body):
    id_prefix = "cmpl"

    prompt: str | list[int]
    max_tokens: int = 16
    logprobs: Logprobs | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, value: object) -> object:
        if isinstance(value, list) and value and all(isinstance(x, str | list) for x in value):
            if len(value) > 1:
                raise ValueError("send one prompt in each request")
            value = value[0]
        is_ids = isinstance(value, list) and all(type(id_) is int for id_ in value)
        if not (is_ids or isinstance(value, str)):
            raise ValueError("must be text or a list of token ids")
        return value

    def to_request(self) -> Request:
        return self._request(self.logprobs, prompt=self.prompt, max_tokens=self.max_tokens)


class Message(BaseModel, strict=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None
    tool_calls: Annotated[list[object], Field(max_length=0)] | None = None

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

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class ChatBody(Body):
    id_prefix = "chatcmpl"

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Logprobs = 0

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return self._request(
            self.top_logprobs if self.logprobs else None,
            prompt=Chat([message.for_template() for message in self.messages]),
            prompt_field="messages",
            max_tokens=getattr(self, limit),
            max_tokens_field=limit,
        )
