"""What the client sends and returns. Fields mean what they do in inference.proto."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Required, TypedDict, cast

from pdmesh.client.errors import InvalidRequestError
from pdmesh.v1 import inference_pb2 as pb
from pdmesh.v1.sampling_pb2 import FinishReason, Token

Piece = pb.GenerateResponse


class Message(TypedDict, total=False):
    role: Required[Literal["system", "user", "assistant", "tool"]]
    content: str
    name: str
    reasoning: str
    tool_calls: Sequence[pb.ToolCall]
    tool_call_id: str


class Tool(TypedDict, total=False):
    name: Required[str]
    description: str
    parameters: Mapping[str, Any]
    strict: bool


class Options(TypedDict, total=False):
    model: str
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    logprobs: int
    echo: bool
    json_schema: Mapping[str, Any]
    tools: Sequence[Tool]
    tool_choice: str
    single_tool_call: bool
    chat_template_kwargs: Mapping[str, Any]
    stream_interval: int
    cache_salt: str
    priority: int


Prompt = str | Sequence[int] | Sequence[Message]
"""A prompt is a text, its token ids, or a conversation."""


@dataclass
class Answer:
    request_id: str
    trace_id: str
    text: str = ""
    reasoning: str = ""
    tool_calls: list[pb.ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    prompt: list[Token] = field(default_factory=list)
    """The prompt's tokens, which are filled in only with `echo`."""
    finish_reason: str = ""
    """The reason is one of stop, length and tool_calls."""
    usage: pb.Usage = field(default_factory=pb.Usage)

    @property
    def message(self) -> Message:
        """The answer as the conversation's next turn."""
        return Message(
            role="assistant",
            content=self.text,
            reasoning=self.reasoning,
            tool_calls=self.tool_calls,
        )


def collect(pieces: Iterable[Piece]) -> list[Answer]:
    answers: dict[int, Answer] = {}
    first = None
    for piece in pieces:
        if first is None:
            first = piece  # The ids are taken from the call's first piece.
        answer = answers.setdefault(piece.index, Answer(first.request_id, first.trace_id))
        answer.text += piece.text
        answer.reasoning += piece.reasoning
        answer.tool_calls += piece.tool_calls
        if piece.HasField("token"):
            answer.tokens += [*piece.earlier_tokens, piece.token]
        answer.prompt += piece.prompt
        if piece.finish_reason:
            name = FinishReason.Name(piece.finish_reason)
            answer.finish_reason = name.removeprefix("FINISH_REASON_").lower()
            answer.usage = piece.usage
    return [answers[index] for index in sorted(answers)]


def _is_chat(prompt: Prompt) -> bool:
    return any(isinstance(item, Mapping) for item in prompt[:1])


def _option_fields(options: Options) -> dict[str, Any]:
    fields: dict[str, Any] = dict(options)
    if unknown := fields.keys() - Options.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)}")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    for name in fields.keys() & {"json_schema", "chat_template_kwargs"}:
        fields[name] = json.dumps(fields[name])
    fields["tools"] = [
        {**tool, "parameters": json.dumps(tool["parameters"]) if "parameters" in tool else ""}
        for tool in options.get("tools", ())
    ]
    return fields


def _prompt_fields(prompts: Sequence[Prompt]) -> dict[str, Any]:
    if isinstance(prompts, str):
        raise TypeError("prompts is a list of prompts, and not one text")
    if len(prompts) == 1:
        (only,) = prompts
        if isinstance(only, str):
            return {"prompt": only}
        return {"messages" if _is_chat(only) else "token_ids": only}
    if any(map(_is_chat, prompts)):
        raise InvalidRequestError("a conversation must be the only prompt of its call")
    batch = [{"text" if isinstance(prompt, str) else "token_ids": prompt} for prompt in prompts]
    return {"prompts": batch}


def generate_request(prompts: Sequence[Prompt], n: int, options: Options) -> pb.GenerateRequest:
    if n < 1:
        raise InvalidRequestError("n: must be at least 1")
    try:
        return pb.GenerateRequest(n=n, **_option_fields(options), **_prompt_fields(prompts))
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def tokenize_request(prompt: str | Sequence[Message]) -> pb.TokenizeRequest:
    if isinstance(prompt, str):
        return pb.TokenizeRequest(prompt=prompt)
    return pb.TokenizeRequest(messages=cast(Any, prompt))
