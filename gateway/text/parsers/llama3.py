"""The format of Llama 3.1 to 3.3, whose answer is the call, with or without `<|python_tag|>`.

{"name": "f", "parameters": {"a": 1}}
"""

from collections.abc import Sequence

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter
from .formats import CallFormat, CallSink, dump
from .json_calls import accept, call_object_rule, read_call_object

OPENER = "<|python_tag|>"


class Llama3(CallFormat):
    openers = (OPENER,)
    markers = (OPENER,)
    bare_start = "{"

    @staticmethod
    def is_taught_by(template: str) -> bool:
        is_llama = "<|start_header_id|>" in template and "ipython" in template
        return is_llama and "<function=" not in template  # Functionary has a format of its own.

    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        yield from read_call_object(cursor, calls, [OPENER])
        while (yield from accept(cursor, ";")) or (yield from cursor.peek("{")):
            yield from cursor.take_run()
            if not (yield from cursor.peek("{")):
                return
            yield from read_call_object(cursor, calls, [OPENER])

    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        return call_object_rule(tool, is_enforced, writer, "parameters")

    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        return call if is_single else f'{call} ("; " {call})*'

    def write_calls(self, calls: Sequence[Json]) -> str:
        objects = [{"name": call["name"], "parameters": call["arguments"]} for call in calls]
        return "; ".join(map(dump, objects))
