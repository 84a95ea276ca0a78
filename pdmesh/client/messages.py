"""What the client sends and returns. Fields mean what they do in inference.proto."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Required, TypedDict

from pydantic import BaseModel

from pdmesh.v1 import inference_pb2 as pb
from pdmesh.v1.sampling_pb2 import FinishReason, Token

Piece = pb.GenerateResponse
OpenAiShape = Mapping[str, Any]
"""A message, tool, tool choice or response format, as OpenAI's API writes it."""


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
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


class ChatOptions(TypedDict, total=False):
    """The options that decide a prompt's tokens."""

    model: str
    tools: Sequence[Tool | OpenAiShape]
    tool_choice: str | OpenAiShape
    allowed_tools: Sequence[str]
    chat_template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str
    add_special_tokens: bool


class Options(ChatOptions, total=False):
    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float] | Mapping[str, float]
    stop: Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    logprobs: int
    echo: bool
    json_schema: Mapping[str, Any]
    strict_schema: bool
    response_format: OpenAiShape
    structured_outputs: Mapping[str, Any]
    single_tool_call: bool
    parallel_tool_calls: bool
    stream_interval: int
    cache_salt: str
    priority: int


Conversation = Sequence[Message | OpenAiShape | BaseModel]
Prompt = str | Sequence[int] | Conversation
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
