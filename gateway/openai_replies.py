"""Writes answers and errors in OpenAI's shapes."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar

from pdmesh.errors import Code, RequestError
from pdmesh.v1.inference_pb2 import GenerateResponse, ToolCall, Usage
from pdmesh.v1.sampling_pb2 import Token, TokenLogprob

from .generation import Generator
from .openai_requests import GenerateBody
from .request import Json, Request
from .timelines import reason_name

STATUSES = {
    Code.INVALID: 400,
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.OVERLOADED: 429,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
    Code.ABORTED: 503,
}
CODES = {Code.NOT_FOUND: "model_not_found", Code.UNAUTHENTICATED: "invalid_api_key"}
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def error_body(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def describe_error(error: RequestError) -> tuple[int, Json]:
    status = STATUSES[error.code]
    code = CODES.get(error.code, error.code.name.lower())
    return status, error_body(status, str(error), error.field, code)


class Reply(ABC):
    """One request's reply, whole or as the chunks of a stream."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerateBody, request: Request, generator: Generator) -> None:
        self._body = body
        self._wants_logprobs = request.sampling.logprobs is not None
        self._tokenizer = generator.tokenizer
        self._head = {"id": request.id, "created": int(time.time()), "model": generator.model_name}
        self._usages: dict[int, Usage] = {}
        self._offsets: Counter[int] = Counter()
        """By choice, once it has begun: characters of the tokens that have had logprobs."""

    @abstractmethod
    def _content(self, pieces: Sequence[GenerateResponse]) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json: ...

    def _text(self, token: Token | TokenLogprob) -> str:
        return self._tokenizer.token_bytes(token.id).decode(errors="replace")

    def _choice(self, pieces: Sequence[GenerateResponse]) -> Json:
        first, last = pieces[0], pieces[-1]
        choice = {"index": last.index, **self._content(pieces), "logprobs": None}
        choice["finish_reason"] = reason_name(last.finish_reason) if last.finish_reason else None
        self._offsets.setdefault(last.index, 0)
        if self._wants_logprobs:
            choice["logprobs"] = self._logprobs(last.index, [*first.prompt, *_tokens(pieces)])
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in _tokens(pieces)]
        if last.HasField("usage"):
            self._usages[last.index] = last.usage
        return choice

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = {index // self._body.n: u for index, u in sorted(self._usages.items())[::-1]}
        prompt = sum(usage.prompt_tokens for usage in prompts.values())
        answer = sum(usage.completion_tokens for usage in self._usages.values())
        cached = sum(usage.cached_tokens for usage in prompts.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def whole(self, pieces: Sequence[GenerateResponse]) -> Json:
        by_choice: dict[int, list[GenerateResponse]] = {}
        for piece in pieces:
            by_choice.setdefault(piece.index, []).append(piece)
        choices = [self._choice(by_choice[index]) for index in sorted(by_choice)]
        body = {"choices": choices, "usage": self._usage()}
        return {**self._head, "object": self.whole_object, **body, **_marks(pieces[-1])}

    def chunks(self, piece: GenerateResponse) -> list[Json]:
        return [self._chunk(piece)]

    def _chunk(self, piece: GenerateResponse) -> Json:
        chunk = {**self._head, "object": self.chunk_object, **_marks(piece)}
        chunk["choices"] = [self._choice([piece])]
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def last_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [{**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}]


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def _content(self, pieces: Sequence[GenerateResponse]) -> Json:
        return {"text": "".join([piece.text for piece in pieces])}

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        """Nothing predicts a prompt's first token, so it has null."""
        texts, offsets = list(map(self._text, tokens)), []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [_logprob(t) if t.HasField("logprob") else None for t in tokens],
            "top_logprobs": [self._likeliest(t) if t.HasField("logprob") else None for t in tokens],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        by_text: dict[str, float] = {}
        entries: list[Token | TokenLogprob] = [*token.top, token]
        for entry in entries:  # Of two that read alike, the likelier stays.
            by_text.setdefault(self._text(entry), _logprob(entry))
        return by_text


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def chunks(self, piece: GenerateResponse) -> list[Json]:
        """Choices begin in order, if need be empty: the openai package appends each to a list."""
        unbegun = range(len(self._offsets), piece.index)
        openings = [self._chunk(GenerateResponse(index=i, fake=piece.fake)) for i in unbegun]
        return [*openings, self._chunk(piece)]

    def _content(self, pieces: Sequence[GenerateResponse]) -> Json:
        message: Json = {} if pieces[0].index in self._offsets else {"role": "assistant"}
        message["content"] = "".join(piece.text for piece in pieces)
        if reasoning := "".join(piece.reasoning for piece in pieces):
            message["reasoning_content"] = reasoning
        if calls := [self._call(call) for piece in pieces for call in piece.tool_calls]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"delta": message} if self._body.stream else {"message": message | {"refusal": None}}

    def _call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        place = {"index": call.index} if self._body.stream else {}
        return {**place, "id": call.id, "type": "function", "function": function}

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        content = [
            self._entry(token) | {"top_logprobs": list(map(self._entry, token.top))}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: Token | TokenLogprob) -> Json:
        encoded = list(self._tokenizer.token_bytes(token.id))
        return {"token": self._text(token), "logprob": _logprob(token), "bytes": encoded}


def _tokens(pieces: Iterable[GenerateResponse]) -> list[Token]:
    with_tokens = (piece for piece in pieces if piece.HasField("token"))
    return [token for piece in with_tokens for token in (*piece.earlier_tokens, piece.token)]


def _logprob(token: Token | TokenLogprob) -> float:
    return max(LOWEST_LOGPROB, token.logprob)


def _marks(piece: GenerateResponse) -> Json:
    return {"fake": True, "system_fingerprint": "fake"} if piece.fake else {}
