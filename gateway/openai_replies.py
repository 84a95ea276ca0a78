"""Writes answers and errors in OpenAI's shapes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pdmesh.errors import Code, RequestError
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Token, TokenLogprob

from .generation import Generator, Request
from .openai_requests import Body

Json = dict[str, Any]

FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}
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

    def __init__(self, body: Body, request: Request, generator: Generator) -> None:
        self._body = body
        self._wants_logprobs = request.sampling.logprobs is not None
        self._tokenizer = generator.tokenizer
        self._head = {"id": request.id, "created": int(time.time()), "model": generator.model_name}
        self._num_chunks = 0

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[Token]) -> Json: ...

    def _text(self, token: Token | TokenLogprob) -> str:
        return self._tokenizer.token_bytes(token.id).decode(errors="replace")

    def _choices(self, pieces: Sequence[GenerateResponse]) -> list[Json]:
        tokens = [piece.token for piece in pieces]
        choice = {
            "index": 0,
            **self._content("".join(piece.text for piece in pieces)),
            "logprobs": self._logprobs(tokens) if self._wants_logprobs else None,
            "finish_reason": FINISH_REASONS.get(pieces[-1].finish_reason),
        }
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
        return [choice]

    def whole(self, pieces: Sequence[GenerateResponse]) -> Json:
        body = {"choices": self._choices(pieces), "usage": _usage(pieces[-1])}
        return {**self._head, "object": self.whole_object, **body, **_marks(pieces[-1])}

    def chunks(self, piece: GenerateResponse) -> Iterator[Json]:
        head = {**self._head, "object": self.chunk_object, **_marks(piece)}
        yield {**head, "choices": self._choices([piece])}
        self._num_chunks += 1
        if piece.finish_reason and self._body.stream_options.include_usage:
            yield {**head, "choices": [], "usage": _usage(piece)}


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        texts, offsets = list(map(self._text, tokens)), []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)
        return {
            "tokens": texts,
            "token_logprobs": list(map(_logprob, tokens)),
            "top_logprobs": [self._likeliest(token) for token in tokens],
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

    def _content(self, text: str) -> Json:
        if not self._body.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": ({} if self._num_chunks else {"role": "assistant"}) | {"content": text}}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        content = [
            self._entry(token) | {"top_logprobs": list(map(self._entry, token.top))}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: Token | TokenLogprob) -> Json:
        encoded = list(self._tokenizer.token_bytes(token.id))
        return {"token": self._text(token), "logprob": _logprob(token), "bytes": encoded}


def _logprob(token: Token | TokenLogprob) -> float:
    return max(LOWEST_LOGPROB, token.logprob)


def _marks(piece: GenerateResponse) -> Json:
    return {"fake": True, "system_fingerprint": "fake"} if piece.fake else {}


def _usage(last: GenerateResponse) -> Json:
    prompt, answer = last.usage.prompt_tokens, last.usage.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": answer,
        "total_tokens": prompt + answer,
        "prompt_tokens_details": {"cached_tokens": last.usage.cached_tokens},
    }
