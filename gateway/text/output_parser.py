"""Splits an answer's text, as it streams, into reasoning, content and tool calls.

    text ──▶ ThoughtReader ──▶ StopStrings ──▶ CallReader ──▶ content
                  └▶ reasoning                      └▶ calls

However the text is cut, the parts are the same. White space around a marker is dropped.
"""

from ..request import Request
from .answer_parts import AnswerParts
from .markers import Markers
from .parsers.call_reader import CallReader
from .parsers.formats import OutputFormat
from .parsers.thought_reader import ThoughtReader
from .stop_strings import StopStrings


class OutputParser:
    def __init__(
        self, request: Request, output_format: OutputFormat, markers: Markers, parts: AnswerParts
    ) -> None:
        self._parts = parts
        self._thoughts = None
        if output_format.reasoning:
            self._thoughts = ThoughtReader(output_format, markers, parts)
        self._stops = None
        if request.stop:
            self._stops = StopStrings(request.stop, markers, request.includes_stop)
        self._calls = CallReader(output_format, markers, parts) if output_format.calls else None
        self.stop_string: str | None = None
        """The stop string that has ended the answer, if one has."""

    @property
    def is_thinking(self) -> bool:
        return self._thoughts is not None and self._thoughts.is_thinking

    @property
    def is_complete(self) -> bool:
        """Whether the answer has made the only tool call that it may."""
        return self._calls is not None and self._calls.is_complete

    def push(self, text: str, is_last: bool, is_cut_off: bool, may_stop: bool = True) -> None:
        """Adds what is now certain to the parts. `is_cut_off` means that the model wasn't done."""
        if self._thoughts:
            text = self._thoughts.push(text, is_last, is_cut_off)
        if self._stops:
            text = self._stops.push(text, is_last, may_stop)
            self.stop_string = self._stops.found
            is_last = is_last or self.stop_string is not None
        if self._calls:
            self._calls.push(text, is_last, is_cut_off)
        else:
            self._parts.add_text(text)
