"""Writes answers in OpenAI's shapes, for completions and for chat."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import ClassVar

from pdmesh.v1.inference_pb2 import GenerateResponse, Usage
from pdmesh.v1.sampling_pb2 import Token, TokenLogprob

from ..http.bodies import data_event
from ..http.reply_writer import ReplyWriter
from ..preprocessor import Preprocessor
from ..request import Json, reason_name
from .requests import GenerateBody

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
DONE_EVENT = b"data: [DONE]\n\n"


class _UsageTotal:
    """A prompt counts once, as its first choice reports it, however many choices it has."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._total = Usage()
        self._by_choice: dict[int, tuple[int, int]] = {}
        """For each choice, the completion tokens and reasoning tokens that are in the total."""
        self._by_prompt: dict[int, tuple[int, int]] = {}
        """For each prompt, the first of its choices that has reported, and its cached tokens."""

    def update(self, index: int, usage: Usage) -> None:
        total = self._total
        completion_tokens, reasoning_tokens = self._by_choice.get(index, (0, 0))
        total.completion_tokens += usage.completion_tokens - completion_tokens
        total.reasoning_tokens += usage.reasoning_tokens - reasoning_tokens
        self._by_choice[index] = usage.completion_tokens, usage.reasoning_tokens
        prompt = index // self._n
        if prompt not in self._by_prompt:
            total.prompt_tokens += usage.prompt_tokens
        first_index, cached_tokens = self._by_prompt.get(prompt, (index, 0))
        if index <= first_index:
            total.cached_tokens += usage.cached_tokens - cached_tokens
            self._by_prompt[prompt] = index, usage.cached_tokens

    def to_json(self) -> Json:
        total = self._total
        return {
            "prompt_tokens": total.prompt_tokens,
            "completion_tokens": total.completion_tokens,
            "total_tokens": total.prompt_tokens + total.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
        }


class OpenAiWriter(ReplyWriter):
    """What the replies to completions and to chat share."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerateBody, model: Preprocessor) -> None:
        self.request = body.to_request(model.sampling_defaults)
        self.is_streamed = body.stream
        self._stream_options = body.stream_options
        self._wants_token_ids = body.return_token_ids
        self._wants_logprobs = self.request.sampling.logprobs is not None
        self._tokenizer = model.tokenizer
        self._header = {
            "id": self.request.id,
            "created": int(time.time()),
            "model": model.model_name,
        }
        self._usage = _UsageTotal(body.n)
        self._text_offsets: dict[int, int] = {}
        """For each choice that has begun, the characters in its tokens that have had logprobs."""

    @abstractmethod
    def _content(self, outputs: Sequence[GenerateResponse]) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json: ...

    def whole(self, outputs: Sequence[GenerateResponse]) -> Json:
        by_choice: dict[int, list[GenerateResponse]] = {}
        for output in outputs:
            by_choice.setdefault(output.index, []).append(output)
        return {
            **self._header,
            "object": self.whole_object,
            "choices": [self._choice(by_choice[index]) for index in sorted(by_choice)],
            "usage": self._usage.to_json(),
            **_fake_marks(outputs[-1]),
        }

    def events(self, output: GenerateResponse) -> bytes:
        return data_event(self._chunk(output))

    def closing_events(self) -> bytes:
        if not self._stream_options.include_usage:
            return DONE_EVENT
        chunk = {
            **self._header,
            "object": self.chunk_object,
            "choices": [],
            "usage": self._usage.to_json(),
        }
        return data_event(chunk) + DONE_EVENT

    def _chunk(self, output: GenerateResponse) -> Json:
        chunk = {**self._header, "object": self.chunk_object, **_fake_marks(output)}
        chunk["choices"] = [self._choice([output])]
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage.to_json()
        return chunk

    def _choice(self, outputs: Sequence[GenerateResponse]) -> Json:
        """Joins consecutive outputs of one choice, and notes its usage."""
        last = outputs[-1]
        choice = {"index": last.index, **self._content(outputs), "logprobs": None}
        choice["finish_reason"] = reason_name(last.finish_reason) if last.finish_reason else None
        self._text_offsets.setdefault(last.index, 0)
        if self._wants_logprobs:
            choice["logprobs"] = self._logprobs(last.index, [*outputs[0].prompt, *_tokens(outputs)])
        if self._wants_token_ids:
            choice["token_ids"] = [token.id for token in _tokens(outputs)]
        if last.HasField("usage"):
            self._usage.update(last.index, last.usage)
        return choice

    def _token_text(self, token: Token | TokenLogprob) -> str:
        return self._tokenizer.token_text(token.id)


class CompletionWriter(OpenAiWriter):
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, outputs: Sequence[GenerateResponse]) -> Json:
        return {"text": "".join([output.text for output in outputs])}

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        """Nothing predicts a prompt's first token, so its logprobs are null."""
        texts = [self._token_text(token) for token in tokens]
        offsets = []
        for text in texts:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [_logprob(t) if t.HasField("logprob") else None for t in tokens],
            "top_logprobs": [self._likeliest(t) if t.HasField("logprob") else None for t in tokens],
            "text_offset": offsets,
        }

    def _likeliest(self, token: Token) -> dict[str, float]:
        by_text: dict[str, float] = {}
        entries: list[Token | TokenLogprob] = [*token.top, token]
        for entry in entries:  # Of two tokens with the same text, the likelier stays.
            by_text.setdefault(self._token_text(entry), _logprob(entry))
        return by_text


class ChatWriter(OpenAiWriter):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def events(self, output: GenerateResponse) -> bytes:
        """Choices begin in order, if need be empty: the openai package appends each to a list."""
        openings = b""
        for index in range(len(self._text_offsets), output.index):
            openings += data_event(self._chunk(GenerateResponse(index=index, fake=output.fake)))
        return openings + data_event(self._chunk(output))

    def _content(self, outputs: Sequence[GenerateResponse]) -> Json:
        has_begun = outputs[0].index in self._text_offsets
        message: Json = {} if has_begun else {"role": "assistant"}
        message["content"] = "".join(output.text for output in outputs)
        if reasoning := "".join(output.reasoning for output in outputs):
            message["reasoning_content"] = reasoning
        if calls := self._tool_calls(outputs):
            message["content"] = message["content"] or None
            message["tool_calls"] = calls
        if self.is_streamed:
            return {"delta": message}
        return {"message": message | {"refusal": None}}

    def _tool_calls(self, outputs: Sequence[GenerateResponse]) -> list[Json]:
        """Joins the pieces of each call. In a stream, only a call's first has its id and name."""
        deltas = (delta for output in outputs for delta in output.tool_call_deltas)
        calls = []
        for index, group in groupby(deltas, lambda delta: delta.index):
            pieces = list(group)
            function = {"arguments": "".join(piece.arguments for piece in pieces)}
            call: Json = {"index": index} if self.is_streamed else {}
            if pieces[0].name:
                call |= {"id": pieces[0].id, "type": "function"}
                function["name"] = pieces[0].name
            calls.append(call | {"function": function})
        return calls

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> Json:
        content = [
            self._logprob_entry(token) | {"top_logprobs": list(map(self._logprob_entry, token.top))}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _logprob_entry(self, token: Token | TokenLogprob) -> Json:
        encoded = list(self._tokenizer.token_bytes(token.id))
        return {"token": self._token_text(token), "logprob": _logprob(token), "bytes": encoded}


def _tokens(outputs: Iterable[GenerateResponse]) -> list[Token]:
    tokens: list[Token] = []
    for output in outputs:
        if output.HasField("token"):
            tokens += output.earlier_tokens
            tokens.append(output.token)
    return tokens


def _logprob(token: Token | TokenLogprob) -> float:
    return max(LOWEST_LOGPROB, token.logprob)


def _fake_marks(output: GenerateResponse) -> Json:
    """A worker with the fake transport writes nonsense, and its replies say so."""
    return {"fake": True, "system_fingerprint": "fake"} if output.fake else {}
