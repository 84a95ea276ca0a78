"""Writes an answer as a response, or as the events that build one. The same steps make both."""

import time
from collections.abc import Iterable, Sequence

import orjson

from pdmesh.errors import invalid
from pdmesh.v1.inference_pb2 import GenerateResponse, Usage
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH

from ..blocks import BlockDelta, BlockKind, BlockSplitter
from ..http.bodies import named_event
from ..http.reply_writer import ReplyWriter
from ..preprocessor import Preprocessor
from ..request import Json
from .logprobs import PendingTokens
from .output_items import FunctionCallItem, MessageItem, OutputItem, ReasoningItem, SummaryItem
from .requests import ResponsesBody

MAX_ECHO_BYTES = 2 << 20
"""This bounds the fields of a request that its reply repeats, which a stream does three times."""
MAX_STREAM_LOGPROBS = 1 << 18
"""A stream's last events repeat all its logprobs, and are written on the event loop."""
NUM_COPIES = 5
"""What a writer keeps is in up to four events of one write, too."""
BYTES_PER_ITEM = 256


class ResponseWriter(ReplyWriter):
    def __init__(self, body: ResponsesBody, model: Preprocessor) -> None:
        self.request = body.to_request(model.sampling_defaults)
        self.is_streamed = body.stream
        self._echo = _serialize_echo(body.echo())
        self.num_kept_bytes = NUM_COPIES * sum(map(len, self._echo.values()))
        self._fields: Json = {
            "id": self.request.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "temperature": self.request.sampling.temperature,
            "top_p": self.request.sampling.top_p,
            "max_output_tokens": self.request.max_tokens,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
            "service_tier": "default",
        }
        self._namespaces = body.offered_tools.namespaces
        self._thought_item = SummaryItem if body.summary else ReasoningItem
        self._pending = PendingTokens(model.tokenizer) if self.request.logprobs_per_token else None
        self._blocks = BlockSplitter()
        self._items: list[OutputItem] = []
        self._call_id = ""
        """The id of the last item's call, if it is one."""
        self._num_logprobs = 0
        self._num_events = 0

    @property
    def tokens_per_output(self) -> int | None:
        """An output doesn't say which of several tokens gave its text, and which its reasoning."""
        return 1 if self._pending else super().tokens_per_output

    def whole(self, outputs: Sequence[GenerateResponse]) -> Json:
        for output in outputs:
            self._add(output)
        return self._response()

    def events(self, output: GenerateResponse) -> bytes:
        self._num_logprobs += self.request.logprobs_per_token
        if self._num_logprobs > MAX_STREAM_LOGPROBS:
            reason = f"a stream may have at most {MAX_STREAM_LOGPROBS} logprobs"
            raise invalid("top_logprobs", reason)
        events = []
        if not self._num_events:
            events = [self._response_event("created"), self._response_event("in_progress")]
        return self._encode(events + self._add(output))

    def closing_events(self) -> bytes:
        return self._encode([self._response_event(self._fields["status"])])

    def failure_events(self, error_event: Json, error: Json) -> bytes:
        """Some clients heed only the first of these events, and some only the second."""
        self._end_item("incomplete")
        self._fields |= {"status": "failed", "error": error}
        return self._encode([error_event, self._response_event("failed")])

    def _add(self, output: GenerateResponse) -> list[Json]:
        """Adds an output to the response, and returns the events that tell of it."""
        if self._pending:
            self._pending.add(output.token)
        events = []
        for delta in self._blocks.deltas(output):
            if delta.opens_block:
                events += self._begin_item(delta)
            if delta.text:
                events.append(self._extend_item(delta))
        if output.tool_calls and output.tool_calls[-1].id == self._call_id:
            events += self._end_item("completed")
        if output.finish_reason:
            events += self._finish(output)
        return events

    def _begin_item(self, delta: BlockDelta) -> list[Json]:
        events = self._end_item("completed")
        self._call_id = delta.call_id
        index = len(self._items)
        item: OutputItem
        if delta.kind is BlockKind.CALL:
            namespace = self._namespaces.get(delta.call_name)
            item = FunctionCallItem(index, delta.call_id, delta.call_name, namespace)
        elif delta.kind is BlockKind.REASONING:
            item = self._thought_item(index)
        else:
            item = MessageItem(index)
        self._items.append(item)
        self.num_kept_bytes += NUM_COPIES * BYTES_PER_ITEM
        return events + item.begin()

    def _extend_item(self, delta: BlockDelta) -> Json:
        item = self._items[-1]
        self.num_kept_bytes += NUM_COPIES * len(delta.text.encode())
        if not isinstance(item, MessageItem):
            if self._pending:
                self._pending.clear()
            return item.extend(delta.text)
        logprobs = []
        if self._pending:
            if delta.opens_block:
                self._pending.drop_before(delta.text)
            logprobs = self._pending.take_logprobs()
            self.num_kept_bytes += NUM_COPIES * sum(map(len, logprobs))
        return item.extend_with_logprobs(delta.text, logprobs)

    def _end_item(self, status: str) -> list[Json]:
        is_open = self._items and self._items[-1].status == "in_progress"
        return self._items[-1].end(status) if is_open else []

    def _finish(self, last: GenerateResponse) -> list[Json]:
        self._fields["usage"] = _usage(last.usage)
        if last.fake:
            self._fields["fake"] = True
        if last.finish_reason == FINISH_REASON_LENGTH:
            details = {"reason": "max_output_tokens"}
            self._fields |= {"status": "incomplete", "incomplete_details": details}
        else:
            self._fields |= {"status": "completed", "completed_at": int(time.time())}
        events = []
        if not self._items:  # Clients take the last item for the answer, even if it is empty.
            events = self._begin_item(BlockDelta(BlockKind.TEXT, "", opens_block=True))
        return events + self._end_item(self._fields["status"])

    def _response(self) -> Json:
        echo = {name: orjson.Fragment(text) for name, text in self._echo.items()}
        return self._fields | {"output": [item.to_json() for item in self._items]} | echo

    def _response_event(self, stage: str) -> Json:
        return {"type": f"response.{stage}", "response": self._response()}

    def _encode(self, events: Iterable[Json]) -> bytes:
        encoded = []
        for event in events:
            event["sequence_number"] = self._num_events
            self._num_events += 1
            encoded.append(named_event(event))
        return b"".join(encoded)


def _serialize_echo(fields: Json) -> dict[str, bytes]:
    """As JSON, the fields take little memory, and the event loop only has to copy them."""
    echo = {name: orjson.dumps(value) for name, value in fields.items()}
    if sum(map(len, echo.values())) > MAX_ECHO_BYTES:
        raise invalid(
            max(echo, key=lambda name: len(echo[name])),
            "the reply repeats instructions, tools, text and metadata, so together they may take "
            f"at most {MAX_ECHO_BYTES >> 20} MiB",
        )
    return echo


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
