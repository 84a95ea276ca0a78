"""Splits the tool calls off an answer's content, in any format.

A call is the client's once its tool's name is known, and its arguments then stream as they come.
Until then its text is held, and becomes content if it turns out to be no call.
"""

from ..answer_parts import AnswerParts
from ..cursor import Cursor, Reading, TrimmedText, discard
from ..markers import Markers
from .formats import CallFormat, NotACallError, OutputFormat
from .value_types import ParameterTypes


class _CompleteError(Exception):
    """The answer has made the only call that it may."""


class CallReader:
    """It is the `CallSink` of its format."""

    def __init__(self, output_format: OutputFormat, markers: Markers, parts: AnswerParts) -> None:
        assert output_format.calls is not None
        self._output_format = output_format
        self._parts = parts
        self._cursor = Cursor(markers)
        self._content = TrimmedText(parts.add_text)
        self._is_cut_off = False
        self.is_complete = False
        self._reading = self._read(output_format.calls)

    def push(self, text: str, is_last: bool, is_cut_off: bool) -> None:
        self._is_cut_off = is_cut_off
        self._cursor.feed(text, is_last)
        try:
            next(self._reading, None)
        except _CompleteError:
            self.is_complete = True

    @property
    def is_cut_off(self) -> bool:
        return self._is_cut_off and self._cursor.was_cut_short

    def begin(self, name: str) -> ParameterTypes:
        if name not in self._output_format.tools:
            raise NotACallError
        self._cursor.taken = None
        self._content.drop_space()
        self._parts.begin_call(name)
        return self._output_format.tools[name]

    def write(self, arguments: str) -> None:
        self._parts.add_arguments(arguments)

    def end(self) -> None:
        self._cursor.taken = []
        if self.is_cut_off:
            return
        self._parts.end_call()
        if self._output_format.is_single_call:
            raise _CompleteError

    def _read(self, calls: CallFormat) -> Reading[None]:
        cursor = self._cursor
        if self._output_format.is_forced:
            yield from self._read_block(calls)
            return
        if calls.bare_start:
            self._content.write((yield from cursor.take_run()))
            if (yield from cursor.peek(calls.bare_start)):
                yield from self._read_block(calls)
        while (yield from cursor.until(self._content.write, *calls.openers)):
            yield from self._read_block(calls)
        self._content.flush()

    def _read_block(self, calls: CallFormat) -> Reading[None]:
        cursor = self._cursor
        cursor.taken = []
        opener = yield from cursor.skip(*calls.openers)
        try:
            yield from calls.read_calls(cursor, self)
        except NotACallError:
            is_half_call = opener is not None and self.is_cut_off
            if not (is_half_call or self._output_format.is_forced):
                self._content.write("".join(cursor.taken))
                cursor.taken = None
                return
        cursor.taken = None
        yield from cursor.take_run()
        if self.is_cut_off:
            yield from cursor.until(discard)  # All that can be left is the beginning of a marker.
