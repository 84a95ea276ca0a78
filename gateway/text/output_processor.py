"""Turns one choice's tokens into outputs: text, reasoning, tool calls, usage and finish reason."""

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

from ..request import Request
from .detokenizer import IncrementalDetokenizer
from .output_parser import OutputParser, Thinking
from .tokenizer import Tokenizer


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        index: int,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        thinking: Thinking,
        stream_interval: int,
        echo: bytes = b"",
    ) -> None:
        """`echo` is a serialized output, which the first one starts from."""
        self.index = index
        self._num_prompt_tokens = len(prompt)
        self.stream_interval = stream_interval
        self._request = request
        self._detokenizer = IncrementalDetokenizer(
            tokenizer.decode, prompt, request.stop, tokenizer.needs_context
        )
        tools = request.tools
        is_plain_text = thinking is Thinking.OFF and not tools.callable
        self._parser = None if is_plain_text else OutputParser(thinking, tools)
        self._num_tokens = 0
        self._echo = echo
        self._output = GenerateResponse(index=index)
        """The next output, which gathers tokens until it is due."""
        # A message keeps every value that a field has had, so its texts are set only once.
        self._texts: list[str] = []
        self._reasonings: list[str] = []

    def push(self, reply: DecodeGenerateResponse, scores: bytes = b"") -> GenerateResponse | None:
        """Returns an output for the first token, the last, and every `stream_interval` between.

        `scores` is a serialized output with the prompt's logprobs, for the first token to carry.
        """
        output = self._output
        token = reply.token
        if self._echo and not self._num_tokens:
            output.MergeFromString(self._echo)
            output.MergeFromString(scores)
            self._texts.append(output.text)
        if self._request.max_tokens == 0:
            reason = FINISH_REASON_LENGTH  # The token was sampled only to have the prompt scored.
        else:
            reason = self._add_token(token, reply.finish_reason)
        if not reason and (self._num_tokens - 1) % self.stream_interval:
            return None
        output.text = "".join(self._texts)
        self._texts.clear()
        if self._reasonings:
            output.reasoning = "".join(self._reasonings)
            self._reasonings.clear()
        output.fake = reply.fake
        output.finish_reason = reason
        if reason or self._request.wants_running_usage:
            usage = output.usage
            usage.prompt_tokens = self._num_prompt_tokens
            usage.completion_tokens = self._num_tokens
            usage.cached_tokens = reply.cached_tokens
        self._output = GenerateResponse(index=self.index)
        return output

    def _add_token(self, token: Token, reason: FinishReason.ValueType) -> FinishReason.ValueType:
        """Returns the finish reason, which a stop string or a tool call may have changed."""
        output = self._output
        if output.HasField("token"):
            output.earlier_tokens.append(output.token)
        output.token.CopyFrom(token)
        self._num_tokens += 1
        shown_id = None if reason == FINISH_REASON_STOP else token.id
        text = self._detokenizer.push(shown_id, bool(reason))
        if self._detokenizer.has_stopped:
            reason = FINISH_REASON_STOP
        parser = self._parser
        if parser is None:
            self._texts.append(text)
            return reason
        parts = GenerateResponse()
        parser.push(text, bool(reason), parts)
        self._texts.append(parts.text)
        self._reasonings.append(parts.reasoning)
        output.tool_calls.extend(parts.tool_calls)
        if parser.is_complete or (parser.num_calls and reason == FINISH_REASON_STOP):
            return FINISH_REASON_TOOL_CALLS
        return reason
