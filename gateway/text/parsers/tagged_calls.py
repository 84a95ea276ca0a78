"""Reads the calls of formats that put each argument in tags, with strings left bare."""

import json
from collections.abc import Sequence
from typing import Any

import orjson

from ..cursor import Cursor, Reading, Sink
from .formats import dump
from .value_types import ValueType, type_of

JSON_OF_PYTHON_LITERAL = {"True": "true", "False": "false", "None": "null"}
NULLS = ("null", "None")


def read_tagged_text(
    cursor: Cursor, sink: Sink, closer: str, followers: Sequence[str]
) -> Reading[None]:
    """Reads a value and its closing tag. A tag that none of `followers` follows is only quoted."""

    def write(text: str) -> None:
        sink(cursor.markers.as_written(text))

    while (yield from cursor.until(write, closer)):
        cursor.taken = []
        yield from cursor.skip(closer)
        yield from cursor.take_run()
        quoted = "".join(cursor.taken)
        cursor.taken = None
        if (yield from cursor.peek(*followers)) or cursor.was_cut_short:
            return
        write(quoted)


class ValueWriter:
    """Writes a bare value as JSON: a string as it comes, and anything else once it is whole."""

    def __init__(self, sink: Sink, types: ValueType, has_own_lines: bool) -> None:
        """With `has_own_lines`, a newline at either end of the text is not part of the value."""
        self._sink = sink
        self._types = types
        self._is_text = types & ~ValueType.NULL == ValueType.STRING
        self._newline = "\n" if has_own_lines else ""
        self._held: list[str] = []
        self._is_streaming = False

    def write(self, text: str) -> None:
        self._held.append(text)
        if not self._is_text:
            return
        held = "".join(self._held)
        if not self._is_streaming:
            held = held.removeprefix(self._newline)
            if any((null + self._newline).startswith(held) for null in NULLS):
                return
            self._is_streaming = True
            self._sink('"')
        certain = held.removesuffix(self._newline)
        self._held = [held[len(certain) :]]
        self._sink(dump(certain)[1:-1])

    def close(self) -> None:
        if self._is_streaming:
            self._sink('"')
            return
        text = "".join(self._held).removeprefix(self._newline).removesuffix(self._newline)
        self._sink(dump(self._value(text)))

    def _value(self, text: str) -> Any:
        """Returns the JSON value in the text if its type fits, and otherwise the text itself."""
        source = JSON_OF_PYTHON_LITERAL.get(text.strip(), text)
        try:
            orjson.loads(source)  # This parser bounds the depth, and refuses NaN.
        except orjson.JSONDecodeError:
            return text
        value = json.loads(source)  # This one keeps long integers whole.
        may_be_bare = ValueType.STRING in self._types
        if may_be_bare and (isinstance(value, str) or type_of(value) not in self._types):
            return text
        return value
