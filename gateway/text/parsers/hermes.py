"""The format of Hermes, Qwen2.5, Qwen3 and Granite 4, and of models that have none of their own.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

from collections.abc import Sequence

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter
from .formats import CallFormat, CallSink, dump
from .json_calls import accept, call_object_rule, read_call_objects
from .qwen3_xml import CLOSER, FUNCTION, OPENER, Qwen3Xml, read_function


class Hermes(CallFormat):
    openers = (OPENER,)
    markers = Qwen3Xml.markers
    has_bare_values = True

    @staticmethod
    def is_taught_by(template: str) -> bool:
        # GLM has the same tags around another format.
        return OPENER in template and "<arg_key>" not in template

    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        yield from cursor.take_run()
        if (yield from cursor.peek(FUNCTION)):
            yield from read_function(cursor, calls)
        else:
            yield from read_call_objects(cursor, calls, [CLOSER])
        yield from accept(cursor, CLOSER)

    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        return call_object_rule(tool, is_enforced, writer)

    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        return f'"\\n" {call} "\\n" {writer.literal(CLOSER)}'

    def write_calls(self, calls: Sequence[Json]) -> str:
        return "\n".join(f"{OPENER}\n{dump(call)}\n{CLOSER}" for call in calls)

    def example_call(self) -> str:
        return f'{OPENER}\n{{"name": NAME, "arguments": OBJECT}}\n{CLOSER}'
