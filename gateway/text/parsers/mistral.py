"""Mistral's formats, from the oldest to the newest.

[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
[TOOL_CALLS]f[ARGS]{"a": 1}
"""

import hashlib
import re
from collections.abc import Sequence

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter, quoted
from .formats import CallFormat, CallSink, ReasoningFormat, dump
from .json_calls import (
    NAME,
    arguments_rule,
    call_object_rule,
    list_rule,
    read_arguments,
    read_call_objects,
)

REASONING = ReasoningFormat("[THINK]", "[/THINK]")
OPENER = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"
ID_LENGTH = 9
ID_PATTERN = f"[A-Za-z0-9]{{{ID_LENGTH}}}"


class Mistral(CallFormat):
    openers = (OPENER,)
    markers = (OPENER, CALL_ID, ARGS)

    def __init__(self, template: str) -> None:
        self._writes_lists = ARGS not in template
        self._writes_ids = CALL_ID in template

    @staticmethod
    def is_taught_by(template: str) -> bool:
        return OPENER in template

    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        yield from cursor.take_run()
        name = yield from cursor.take_run(NAME)
        if not name:
            yield from read_call_objects(cursor, calls, [OPENER])
            return
        if (yield from cursor.skip(CALL_ID)):
            yield from cursor.take_run(NAME)
        yield from cursor.skip(ARGS)
        yield from read_arguments(cursor, calls, name, [OPENER])

    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        if self._writes_lists:
            return call_object_rule(tool, is_enforced, writer)
        call_id = f"({writer.literal(CALL_ID)} /{ID_PATTERN}/)?" if self._writes_ids else ""
        arguments = arguments_rule(tool, is_enforced, writer)
        return f"{quoted(tool.name)} {call_id} {writer.literal(ARGS)} {arguments}"

    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        return f'" "? {list_rule(call, is_single)}' if self._writes_lists else call

    def write_calls(self, calls: Sequence[Json]) -> str:
        if self._writes_lists:
            return OPENER + dump(calls)
        return "".join(f"{OPENER}{call['name']}{ARGS}{dump(call['arguments'])}" for call in calls)

    def template_call_id(self, call_id: str) -> str:
        """Mistral's templates refuse any id but one of nine letters and digits."""
        if re.fullmatch(ID_PATTERN, call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]
