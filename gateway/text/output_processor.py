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
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.stream_interval = stream_interval
        self._request = request
        self._detokenizer = IncrementalDetokenizer(
            tokenizer.decode, prompt, request.stop, tokenizer.needs_context
        )
        tools = request.tools
        is_plain_text = thinking is Thinking.OFF and not tools.callable
        self._parser = None if is_plain_text else OutputParser(thinking, tools)
        self._num_tokens = 0
        self._output = GenerateResponse(index=index)
        """The next output, which gathers tokens until it is due."""
        if request.echo:
            self._echo_prompt(tokenizer)

    def _echo_prompt(self, tokenizer: Tokenizer) -> None:
        """The prompt's other tokens follow in `push`, since a worker supplies their logprobs."""
        original = self._request.prompts[self.index // self._request.n]
        if isinstance(original, str):
            self._output.text = original
        else:
            self._output.text = tokenizer.decode(self.prompt, skip_special=False)
        self._output.prompt.add(id=self.prompt[0])

    def push(self, reply: DecodeGenerateResponse) -> GenerateResponse | None:
        """Returns an output for the first token, the last, and every `stream_interval` between."""
        output = self._output
        token = reply.token
        if self._request.echo and not self._num_tokens:
            output.prompt.extend(token.prompt or [Token(id=id_) for id_ in self.prompt[1:]])
            token.ClearField("prompt")
        if self._request.max_tokens == 0:
            reason = FINISH_REASON_LENGTH  # The token was sampled only to have the prompt scored.
        else:
            reason = self._add_token(token, reply.finish_reason)
        if not reason and (self._num_tokens - 1) % self.stream_interval:
            return None
        output.fake = reply.fake
        output.finish_reason = reason
        if reason or self._request.wants_running_usage:
            usage = output.usage
            usage.prompt_tokens = len(self.prompt)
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
            output.text += text
            return reason
        parser.push(text, bool(reason), output)
        if parser.is_complete or (parser.num_calls and reason == FINISH_REASON_STOP):
            return FINISH_REASON_TOOL_CALLS
        return reason
