"""The format of Granite 3. Granite 3.1 often spells the opener as `<tool_call>`.

<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]
"""

from collections.abc import Sequence

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter
from .formats import CallFormat, CallSink, ReasoningFormat, dump
from .json_calls import call_object_rule, list_rule, read_call_objects

REASONING_3_2 = ReasoningFormat("Here is my thought process:", "Here is my response:")
REASONING_3_3 = ReasoningFormat("<think>", "</think>", "<response>", "</response>")
OPENER = "<|tool_call|>"


class Granite(CallFormat):
    openers = (OPENER, "<tool_call>")
    markers = openers

    @staticmethod
    def is_taught_by(template: str) -> bool:
        return OPENER in template and "<|start_of_role|>" in template

    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        yield from read_call_objects(cursor, calls, self.openers)

    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        return call_object_rule(tool, is_enforced, writer)

    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        return list_rule(call, is_single)

    def write_calls(self, calls: Sequence[Json]) -> str:
        return OPENER + dump(calls)
