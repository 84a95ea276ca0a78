"""Gathers an answer's reasoning, content and tool calls, from one output to the next."""

import uuid
from dataclasses import dataclass, field

from pdmesh.v1.inference_pb2 import GenerateResponse, ToolCall, ToolCallDelta

from .markers import Markers

CALL_ID_DIGITS = 24


@dataclass
class _Call:
    header: ToolCall
    """It has everything but the arguments."""
    text_position: int
    arguments: list[str] = field(default_factory=list)
    num_given: int | None = None
    """How many pieces of `arguments` are in earlier outputs, or None if the call is in none."""
    has_ended: bool = False


class AnswerParts:
    """A message keeps every value that a field has had, so an output's texts are set only once."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._texts: list[str] = []
        self._text_length = 0
        self._reasonings: list[str] = []
        self._calls: list[_Call] = []
        """The calls that no output has had in full yet."""
        self.num_calls = 0

    @property
    def has_text(self) -> bool:
        return self._text_length > 0

    def add_text(self, text: str) -> None:
        text = self._markers.as_shown(text)
        self._texts.append(text)
        self._text_length += len(text)

    def add_reasoning(self, text: str) -> None:
        self._reasonings.append(self._markers.as_shown(text))

    def begin_call(self, name: str) -> None:
        call_id = f"call_{uuid.uuid4().hex[:CALL_ID_DIGITS]}"
        header = ToolCall(index=self.num_calls, id=call_id, name=name)
        self._calls.append(_Call(header, self._text_length))
        self.num_calls += 1

    def add_arguments(self, text: str) -> None:
        self._calls[-1].arguments.append(self._markers.as_written(text))

    def end_call(self) -> None:
        self._calls[-1].has_ended = True

    def move_to(self, output: GenerateResponse) -> None:
        output.text = "".join(self._texts)
        self._texts.clear()
        self._text_length = 0
        if self._reasonings:
            output.reasoning = "".join(self._reasonings)
            self._reasonings.clear()
        if self._calls:
            for call in self._calls:
                _move_call(call, output)
            self._calls = [call for call in self._calls if not call.has_ended]


def _move_call(call: _Call, output: GenerateResponse) -> None:
    header = call.header
    arguments = "".join(call.arguments[call.num_given :])
    if call.num_given is None:
        delta = ToolCallDelta(index=header.index, id=header.id, name=header.name)
        delta.arguments = arguments
        delta.text_position = call.text_position
        output.tool_call_deltas.append(delta)
    elif arguments:
        output.tool_call_deltas.add(index=header.index, arguments=arguments)
    call.num_given = len(call.arguments)
    if call.has_ended:
        header.arguments = "".join(call.arguments)
        output.tool_calls.append(header)
