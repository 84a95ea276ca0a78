"""One answer of a request: its tokens in, its messages out."""

from collections.abc import Sequence

from pdmesh.v1.decode_pb2 import DecodeGenerateResponse
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FinishReason,
    Token,
)

from .parts import Parts, Thinking
from .request import Request, Tools
from .text import TextStream
from .tokenizer import Tokenizer


class Choice:
    def __init__(
        self,
        request: Request,
        index: int,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        thinking: Thinking,
        interval: int,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self._request = request
        self.interval = interval
        self._text = TextStream(tokenizer.decode, prompt, request.stop, tokenizer.needs_context)
        tools = request.chat.tools if request.chat else Tools()
        is_plain = thinking is Thinking.OFF and not tools.callable
        self._parts = None if is_plain else Parts(thinking, tools)
        self._num_tokens = 0
        self._piece = GenerateResponse(index=index)
        if request.echo:
            given = request.prompts[index // request.n]
            is_text = isinstance(given, str)
            self._piece.text = (
                str(given) if is_text else tokenizer.decode(prompt, skip_special=False)
            )
            self._piece.prompt.add(id=prompt[0])

    def push(self, reply: DecodeGenerateResponse) -> GenerateResponse | None:
        """A message for the first token, for the last, and for every `interval` between."""
        piece, token, reason = self._piece, reply.token, reply.finish_reason
        if self._request.echo and not self._num_tokens:
            piece.prompt.extend(token.prompt or [Token(id=id_) for id_ in self.prompt[1:]])
            token.ClearField("prompt")
        is_wanted = self._request.max_tokens != 0  # Or it was drawn only to have the prompt scored.
        reason = self._add(token, reason) if is_wanted else FINISH_REASON_LENGTH
        if not reason and (self._num_tokens - 1) % self.interval:
            return None
        piece.fake, piece.finish_reason = reply.fake, reason
        if reason or self._request.wants_running_usage:
            usage = piece.usage
            usage.prompt_tokens, usage.completion_tokens = len(self.prompt), self._num_tokens
            usage.cached_tokens = reply.cached_tokens
        self._piece = GenerateResponse(index=self.index)
        return piece

    def _add(self, token: Token, reason: FinishReason.ValueType) -> FinishReason.ValueType:
        piece, parts = self._piece, self._parts
        if piece.HasField("token"):
            piece.earlier_tokens.append(piece.token)
        piece.token.CopyFrom(token)
        self._num_tokens += 1
        text = self._text.push(None if reason == FINISH_REASON_STOP else token.id, bool(reason))
        reason = FINISH_REASON_STOP if self._text.stopped else reason
        if parts is None:
            piece.text += text
            return reason
        parts.push(text, bool(reason), piece)
        has_called = parts.is_complete or (parts.num_calls and reason == FINISH_REASON_STOP)
        return FINISH_REASON_TOOL_CALLS if has_called else reason
