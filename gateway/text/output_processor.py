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
from .answer_parts import AnswerParts
from .detokenizer import IncrementalDetokenizer
from .markers import Markers
from .output_parser import OutputParser
from .parsers.formats import OutputFormat
from .tokenizer import Tokenizer


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        index: int,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        output_format: OutputFormat,
        stream_interval: int,
        echo: bytes = b"",
    ) -> None:
        """`echo` is a serialized output, which the first one starts from."""
        self.index = index
        self._num_prompt_tokens = len(prompt)
        self.stream_interval = stream_interval
        self._request = request
        skips_special = request.skips_special_tokens
        markers = Markers(tokenizer, output_format.markers, skips_special)
        # A chat's answer is a text of its own, whose first word has no space before it.
        is_new_text = request.chat is not None and not request.chat.continues_final_message
        self._detokenizer = IncrementalDetokenizer(
            tokenizer, () if is_new_text else prompt, skips_special, markers.stand_ins
        )
        self._parts = AnswerParts(markers)
        self._parser = None
        if output_format.reasoning or output_format.calls or request.stop:
            self._parser = OutputParser(request, output_format, markers, self._parts)
        self._num_tokens = 0
        self._num_reasoning_tokens = 0
        self._echo = echo
        self._output = GenerateResponse(index=index)
        """The next output, which gathers tokens until it is due."""

    def push(self, reply: DecodeGenerateResponse, scores: bytes = b"") -> GenerateResponse | None:
        """Returns an output for the first token, the last, and every `stream_interval` between.

        `scores` is a serialized output with the prompt's logprobs, for the first token to carry.
        """
        output = self._output
        if self._echo and not self._num_tokens:
            output.MergeFromString(self._echo)
            output.MergeFromString(scores)
            self._parts.add_text(output.text)
        if self._request.max_tokens == 0:
            reason = FINISH_REASON_LENGTH  # The token was sampled only to have the prompt scored.
        else:
            reason = self._add_token(reply.token, reply.finish_reason)
        if not reason and (self._num_tokens - 1) % self.stream_interval:
            return None
        self._parts.move_to(output)
        if reply.fake:
            output.fake = True
        if reason:
            output.finish_reason = reason
        if reason or self._request.wants_running_usage:
            usage = output.usage
            usage.prompt_tokens = self._num_prompt_tokens
            usage.completion_tokens = self._num_tokens
            usage.cached_tokens = reply.cached_tokens
            usage.reasoning_tokens = self._num_reasoning_tokens
        self._output = GenerateResponse(index=self.index)
        return output

    def _add_token(self, token: Token, reason: FinishReason.ValueType) -> FinishReason.ValueType:
        """Returns the finish reason, which a stop string or a tool call may have changed."""
        output = self._output
        if output.HasField("token"):
            output.earlier_tokens.append(output.token)
        output.token.CopyFrom(token)
        self._num_tokens += 1
        text = ""
        if reason != FINISH_REASON_STOP or self._request.includes_stop:
            text = self._detokenizer.push(token.id)
        if reason:
            text += self._detokenizer.finish()
        parser = self._parser
        if parser is None:
            self._parts.add_text(text)
            return reason
        was_thinking = parser.is_thinking
        may_stop = self._num_tokens > self._request.min_tokens
        parser.push(text, bool(reason), reason == FINISH_REASON_LENGTH, may_stop)
        if was_thinking or parser.is_thinking:
            self._num_reasoning_tokens += 1
        if parser.stop_string is not None:
            output.stop_string = parser.stop_string
            reason = FINISH_REASON_STOP
        if self._parts.num_calls and (parser.is_complete or reason == FINISH_REASON_STOP):
            return FINISH_REASON_TOOL_CALLS
        return reason
