"""The format of Qwen3-Coder, Qwen3.5, Nemotron 3 and MiMo. MiMo puts no newlines around a value.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Sequence

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter, quoted
from .formats import CallFormat, CallSink, NotACallError, dump
from .json_calls import NAME, accept, expect, read_call_objects
from .tagged_calls import ValueWriter, read_tagged_text
from .tagged_rules import Parameter, parameters_rule
from .value_types import ValueType

OPENER = "<tool_call>"
CLOSER = "</tool_call>"
FUNCTION = "<function="
END_FUNCTION = "</function>"
PARAMETER = "<parameter="
END_PARAMETER = "</parameter>"
KEY = re.compile(r"[^>\n]*")


class Qwen3Xml(CallFormat):
    openers = (OPENER,)
    markers = (OPENER, CLOSER, END_FUNCTION, END_PARAMETER)
    has_bare_values = True

    @staticmethod
    def is_taught_by(template: str) -> bool:
        return OPENER in template and FUNCTION in template

    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        yield from cursor.take_run()
        if (yield from cursor.peek("{")):
            yield from read_call_objects(cursor, calls, [CLOSER])
        else:
            yield from read_function(cursor, calls)
        yield from accept(cursor, CLOSER)

    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        any_value = f'{writer.text_until(END_PARAMETER)} "\\n"'

        def tags(parameter: Parameter) -> str:
            opening = quoted(f"{PARAMETER}{parameter.key}>")
            value = parameter.json_rule
            if parameter.choices is not None:
                nulls = ["null"] if parameter.is_nullable else []
                value = " | ".join(map(quoted, [*parameter.choices, *nulls]))
            if value is None:
                return f"{opening} {any_value}"
            return f'{opening} "\\n"? ({value}) "\\n"? {writer.literal(END_PARAMETER)} "\\n"'

        free = rf"/{PARAMETER}[^>\n]+>/ {any_value}"
        parameters = parameters_rule(tool, is_enforced, writer, tags, free)
        opening = quoted(f"{FUNCTION}{tool.name}>\n")
        return f"{opening} {parameters} {writer.literal(END_FUNCTION)}"

    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        return f'"\\n" {call} "\\n" {writer.literal(CLOSER)}'

    def write_calls(self, calls: Sequence[Json]) -> str:
        lines = []
        for call in calls:
            lines += [OPENER, f"{FUNCTION}{call['name']}>"]
            for key, value in call["arguments"].items():
                text = value if isinstance(value, str) else dump(value)
                lines += [f"{PARAMETER}{key}>", text, END_PARAMETER]
            lines += [END_FUNCTION, CLOSER]
        return "\n".join(lines)


def read_function(cursor: Cursor, calls: CallSink) -> Reading[None]:
    yield from expect(cursor, FUNCTION)
    name = yield from cursor.take_run(NAME)
    if not (yield from cursor.skip(">")):
        raise NotACallError
    types = calls.begin(name)
    calls.write("{")
    separator = ""
    while (yield from accept(cursor, PARAMETER)):
        key = yield from cursor.take_run(KEY)
        yield from cursor.skip(">")
        calls.write(f"{separator}{dump(key)}: ")
        separator = ", "
        value = ValueWriter(calls.write, types.get(key, ValueType.ANY), has_own_lines=True)
        followers = [PARAMETER, END_FUNCTION, CLOSER]
        yield from read_tagged_text(cursor, value.write, END_PARAMETER, followers)
        if not calls.is_cut_off:
            value.close()
    yield from cursor.skip(END_FUNCTION)
    if not calls.is_cut_off:
        calls.write("}")
    calls.end()
