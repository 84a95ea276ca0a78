# ruff: noqa: RUF001, RUF002 - DeepSeek's markers have full-width bars
"""The formats of DeepSeek-V3 and R1, and of V3.1. A block has any number of calls.

<｜tool▁call▁begin｜>function<｜tool▁sep｜>f
```json
{"a": 1}
```<｜tool▁call▁end｜>

<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>
"""

from collections.abc import Sequence

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter
from .formats import CallFormat, CallSink, dump
from .json_calls import NAME, accept, arguments_rule, expect, read_arguments

OPENER = "<｜tool▁calls▁begin｜>"
CLOSER = "<｜tool▁calls▁end｜>"
CALL = "<｜tool▁call▁begin｜>"
END_CALL = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"
FENCE = "```"


class DeepSeek(CallFormat):
    openers = (OPENER,)
    markers = (OPENER, CLOSER, CALL, END_CALL, SEPARATOR)

    def __init__(self, template: str) -> None:
        self._has_fences = f"{FENCE}json" in template
        self._between_calls = "\n" if self._has_fences else ""

    @staticmethod
    def is_taught_by(template: str) -> bool:
        return OPENER in template

    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        yield from expect(cursor, CALL)
        yield from self._read_call(cursor, calls)
        while (yield from accept(cursor, CALL, CLOSER)) == CALL:
            yield from self._read_call(cursor, calls)

    def _read_call(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        name = yield from cursor.take_run(NAME)
        yield from expect(cursor, SEPARATOR)
        name = (yield from cursor.take_run(NAME)) or name  # The first word was the call's type.
        yield from accept(cursor, f"{FENCE}json")
        yield from read_arguments(cursor, calls, name, [END_CALL, FENCE])
        yield from accept(cursor, FENCE)
        yield from accept(cursor, END_CALL)

    def _around_arguments(self, name: str) -> tuple[str, str]:
        if self._has_fences:
            return f"{CALL}function{SEPARATOR}{name}\n{FENCE}json\n", f"\n{FENCE}{END_CALL}"
        return f"{CALL}{name}{SEPARATOR}", END_CALL

    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        before, after = map(writer.literal, self._around_arguments(tool.name))
        return f"{before} {arguments_rule(tool, is_enforced, writer)} {after}"

    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        others = "" if is_single else f"({writer.literal(self._between_calls)} {call})*"
        return f"{call} {others} {writer.literal(CLOSER)}"

    def write_calls(self, calls: Sequence[Json]) -> str:
        texts = []
        for call in calls:
            before, after = self._around_arguments(call["name"])
            texts.append(before + dump(call["arguments"]) + after)
        return OPENER + self._between_calls.join(texts) + CLOSER
