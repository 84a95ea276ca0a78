"""Reads and constrains the calls of formats that give their arguments as JSON."""

import re
from collections.abc import Sequence

import orjson

from ...request import Json, Tool
from ..cursor import Cursor, Reading, Sink, discard
from ..lark import LarkWriter, quoted
from .formats import CallSink, NotACallError, dump

NAME = re.compile(r"[A-Za-z0-9_.-]*")
SCALAR = re.compile(r"[A-Za-z0-9+.-]*")
ARGUMENT_KEYS = ("arguments", "parameters")
OTHER_KEYS = ("type", "id")
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def expect(cursor: Cursor, *options: str) -> Reading[str]:
    """Reads white space, and then one of the options."""
    yield from cursor.take_run()
    option = yield from cursor.skip(*options)
    if option is None:
        raise NotACallError
    return option


def accept(cursor: Cursor, *options: str) -> Reading[str | None]:
    """Reads white space, and then one of the options if it is there."""
    yield from cursor.take_run()
    return (yield from cursor.skip(*options))


def read_value(cursor: Cursor, sink: Sink, closers: Sequence[str]) -> Reading[None]:
    """Gives `sink` one JSON value as it comes. Outside its strings, a closer ends it early."""
    if not (yield from cursor.peek("{", "[", '"')):
        sink((yield from cursor.take_run(SCALAR)))
        return
    depth = 0
    while found := (yield from cursor.until(sink, *closers, "{", "[", "}", "]", '"')):
        if found in closers:
            return
        sink((yield from cursor.take_one()))
        if found == '"':
            yield from _read_rest_of_string(cursor, sink)
        else:
            depth += 1 if found in "{[" else -1
        if depth == 0:
            return


def _read_rest_of_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    while found := (yield from cursor.until(sink, '"', "\\")):
        sink((yield from cursor.take_one()))
        if found == '"':
            return
        sink((yield from cursor.take_one()))


def read_arguments(
    cursor: Cursor, calls: CallSink, name: str, closers: Sequence[str]
) -> Reading[None]:
    """Reads the JSON object that follows a call's name."""
    yield from cursor.take_run()
    if not (yield from cursor.peek("{")):
        raise NotACallError
    calls.begin(name)
    yield from read_value(cursor, calls.write, closers)
    calls.end()


def read_call_object(cursor: Cursor, calls: CallSink, closers: Sequence[str]) -> Reading[None]:
    """Reads `{"name": ..., "arguments": ...}`. Arguments that precede the name are held."""
    yield from expect(cursor, "{")
    name = ""
    arguments = "{}"
    while True:
        key = yield from _read_word(cursor)
        yield from expect(cursor, ":")
        yield from cursor.take_run()
        if key == "name":
            name = yield from _read_word(cursor)
        elif key in ARGUMENT_KEYS and name and (yield from cursor.peek("{")):
            yield from read_arguments(cursor, calls, name, closers)
            yield from _skip_rest_of_object(cursor, closers)
            return
        elif key in ARGUMENT_KEYS + OTHER_KEYS:
            pieces: list[str] = []
            yield from read_value(cursor, pieces.append, closers)
            if key in ARGUMENT_KEYS:
                arguments = _as_object_text(cursor.markers.as_written("".join(pieces)))
        else:
            raise NotACallError
        if (yield from expect(cursor, ",", "}")) == "}":
            break
    calls.begin(name)
    calls.write(arguments)
    calls.end()


def read_call_objects(cursor: Cursor, calls: CallSink, closers: Sequence[str]) -> Reading[None]:
    """Reads one call's object, or a list of them."""
    is_list = yield from accept(cursor, "[")
    yield from read_call_object(cursor, calls, closers)
    while is_list and (yield from accept(cursor, ",", "]")) == ",":
        yield from read_call_object(cursor, calls, closers)


def _read_word(cursor: Cursor) -> Reading[str]:
    """Reads a key or a tool's name, with its quotes."""
    yield from expect(cursor, '"')
    word = yield from cursor.take_run(NAME)
    if not (yield from cursor.skip('"')):
        raise NotACallError
    return word


def _skip_rest_of_object(cursor: Cursor, closers: Sequence[str]) -> Reading[None]:
    while (yield from accept(cursor, ",", ":", "}")) in (",", ":"):
        yield from cursor.take_run()
        yield from read_value(cursor, discard, closers)


def _as_object_text(text: str) -> str:
    """Some models write null for no arguments, or put the arguments' JSON in a string."""
    if text == "null":
        return "{}"
    if text.startswith('"'):
        try:
            text = orjson.loads(text).strip()
        except orjson.JSONDecodeError:
            raise NotACallError from None
    if not text.startswith("{"):
        raise NotACallError
    return text


def arguments_rule(tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
    schema: Json = {"type": "object"}
    if is_enforced:
        schema |= tool.parameters or NO_ARGUMENTS
    return writer.json(schema, tool.is_strict)


def call_object_rule(
    tool: Tool, is_enforced: bool, writer: LarkWriter, key: str = "arguments"
) -> str:
    # The pieces end where JSON's own do, so the lexer can follow a JSON answer beside the call.
    opening = ["{", '"name"', ": ", dump(tool.name), ", ", dump(key), ": "]
    return f'{" ".join(map(quoted, opening))} {arguments_rule(tool, is_enforced, writer)} "}}"'


def list_rule(call: str, is_single: bool) -> str:
    return f'"[" {call} "]"' if is_single else f'"[" {call} (", " {call})* "]"'
