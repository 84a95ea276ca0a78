"""Writes an answer as one of Anthropic's messages, or as the events that add up to it.

message_start, (content_block_start, content_block_delta+, content_block_stop)*, message_delta,
message_stop
"""

import sys
from collections.abc import Iterable, Sequence

from pdmesh.v1.inference_pb2 import GenerateResponse, Usage
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS

from ..blocks import BlockDelta, BlockKind, BlockSplitter
from ..http.bodies import named_event
from ..http.reply_writer import ReplyWriter
from ..request import Json, Request
from .reply_blocks import ReplyBlock, TextBlock, ThinkingBlock, ToolUseBlock
from .requests import MessagesBody


class MessageWriter(ReplyWriter):
    def __init__(self, body: MessagesBody, request: Request, model_name: str) -> None:
        self.request = request
        self.is_streamed = body.stream
        self._model_name = model_name
        self._max_tokens = body.max_tokens
        """This is what the client asked for. The context may leave the request fewer."""
        self._omits_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._held_tools = {tool.name for tool in body.tools if not tool.eager_input_streaming}
        self._splitter = BlockSplitter()
        self._has_started = False
        self._block: ReplyBlock | None = None
        """The block that the stream is in."""
        self._block_index = 0

    def whole(self, outputs: Sequence[GenerateResponse]) -> Json:
        blocks: list[ReplyBlock] = []
        for output in outputs:
            for delta in self._deltas(output):
                if delta.opens_block:
                    blocks.append(self._new_block(delta))
                blocks[-1].pieces.append(delta.text)
        last = outputs[-1]
        content = [block.whole(block is blocks[-1] and _is_cut_off(last)) for block in blocks]
        return self._message(last) | {"content": content} | self._stop(last)

    def events(self, output: GenerateResponse) -> bytes:
        events = b""
        if not self._has_started:
            self._has_started = True
            events += _event("message_start", message=self._message(output))
        for delta in self._deltas(output):
            events += self._block_events(delta)
        if output.finish_reason:
            events += self._close_block(_is_cut_off(output))
            usage = self._usage(output.usage)
            events += _event("message_delta", delta=self._stop(output), usage=usage)
        return events

    def closing_events(self) -> bytes:
        return _event("message_stop")

    def _deltas(self, output: GenerateResponse) -> Iterable[BlockDelta]:
        return () if self._max_tokens == 0 else self._splitter.deltas(output)

    def _new_block(self, delta: BlockDelta) -> ReplyBlock:
        if delta.kind is BlockKind.CALL:
            return ToolUseBlock(delta.call_id, delta.call_name, delta.call_name in self._held_tools)
        if delta.kind is BlockKind.REASONING:
            return ThinkingBlock(self._omits_thought)
        return TextBlock()

    def _block_events(self, delta: BlockDelta) -> bytes:
        """A block that is held has empty deltas, so that its connection doesn't look idle."""
        events = b""
        if delta.opens_block:
            events += self._close_block(is_cut_off=False)
            self._block = self._new_block(delta)
            opening = self._block.opening()
            events += _event("content_block_start", index=self._block_index, content_block=opening)
        block = self._block
        assert block is not None
        if block.is_held:
            block.pieces.append(delta.text)
            self.num_kept_bytes += sys.getsizeof(delta.text)
        return events + self._delta_event(block.delta("" if block.is_held else delta.text))

    def _close_block(self, is_cut_off: bool) -> bytes:
        if self._block is None:
            return b""
        events = b"".join(map(self._delta_event, self._block.closing_deltas(is_cut_off)))
        events += _event("content_block_stop", index=self._block_index)
        self._block = None
        self._block_index += 1
        return events

    def _delta_event(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._block_index, delta=delta)

    def _message(self, output: GenerateResponse) -> Json:
        """Returns the message without its content and its ending."""
        message: Json = {
            "id": self.request.id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output.usage),
        }
        # A worker with the fake transport writes nonsense, and its replies say so.
        return message | {"fake": True} if output.fake else message

    def _stop(self, last: GenerateResponse) -> Json:
        if self._max_tokens == 0:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        return {"stop_reason": self._stop_reason(last), "stop_sequence": last.stop_string or None}

    def _stop_reason(self, last: GenerateResponse) -> str:
        if last.stop_string:
            return "stop_sequence"
        if last.finish_reason == FINISH_REASON_LENGTH:
            has_used_all = last.usage.completion_tokens == self._max_tokens
            return "max_tokens" if has_used_all else "model_context_window_exceeded"
        return "tool_use" if last.finish_reason == FINISH_REASON_TOOL_CALLS else "end_turn"

    def _usage(self, usage: Usage) -> Json:
        """Anthropic's three counts of input tokens add up to the prompt."""
        if self._max_tokens == 0:
            usage = Usage(prompt_tokens=usage.prompt_tokens, cached_tokens=usage.cached_tokens)
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _event(kind: str, **fields: object) -> bytes:
    return named_event({"type": kind, **fields})


def _is_cut_off(last: GenerateResponse) -> bool:
    return last.finish_reason == FINISH_REASON_LENGTH or bool(last.stop_string)
