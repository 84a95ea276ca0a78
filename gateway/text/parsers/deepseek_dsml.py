# ruff: noqa: RUF001, RUF002 - DeepSeek's markers have full-width bars
"""The format of DeepSeek-V3.2 and V4, which differ in the names of their tags.

<｜DSML｜function_calls>
<｜DSML｜invoke name="f">
<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

import re
from collections.abc import Sequence

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter, quoted
from .formats import CallFormat, CallSink, dump
from .json_calls import NAME, accept, expect
from .tagged_calls import ValueWriter, read_tagged_text
from .tagged_rules import QUOTED_TYPES, Parameter, parameters_rule
from .value_types import ValueType

DSML = "｜DSML｜"
KEY = re.compile(r'[^"\n]*')
IS_STRING = '" string="true">'
IS_JSON = '" string="false">'


class DeepSeekDsml(CallFormat):
    markers = (DSML,)

    def __init__(self, template: str) -> None:
        prefix = DSML
        if "function_calls>" in template:
            block = "function_calls"
        elif " calls>" in template:
            prefix = f"{DSML} "
            block = "calls"
        else:
            block = "tool_calls"
        self.openers = (f"<{prefix}{block}>",)
        self._closer = f"</{prefix}{block}>"
        self._invoke = f'<{prefix}invoke name="'
        self._end_invoke = f"</{prefix}invoke>"
        self._parameter = f'<{prefix}parameter name="'
        self._end_parameter = f"</{prefix}parameter>"

    @staticmethod
    def is_taught_by(template: str) -> bool:
        return DSML in template

    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        yield from expect(cursor, self._invoke)
        yield from self._read_call(cursor, calls)
        while (yield from accept(cursor, self._invoke, self._closer)) == self._invoke:
            yield from self._read_call(cursor, calls)

    def _read_call(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        name = yield from cursor.take_run(NAME)
        yield from expect(cursor, '">')
        calls.begin(name)
        calls.write("{")
        separator = ""
        while (yield from accept(cursor, self._parameter)):
            key = yield from cursor.take_run(KEY)
            is_json = (yield from cursor.skip(IS_STRING, IS_JSON, '">')) == IS_JSON
            calls.write(f"{separator}{dump(key)}: ")
            separator = ", "
            types = QUOTED_TYPES if is_json else ValueType.STRING
            value = ValueWriter(calls.write, types, has_own_lines=False)
            followers = [self._parameter, self._end_invoke]
            yield from read_tagged_text(cursor, value.write, self._end_parameter, followers)
            if not calls.is_cut_off:
                value.close()
        yield from cursor.skip(self._end_invoke)
        if not calls.is_cut_off:
            calls.write("}")
        calls.end()

    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        any_text = writer.text_until(self._end_parameter)
        end = writer.literal(self._end_parameter)
        start = writer.literal(self._parameter)

        def tags(parameter: Parameter) -> str:
            if parameter.json_rule:
                value = f"{quoted(IS_JSON)} {parameter.json_rule} {end}"
            elif parameter.choices is None:
                value = f"{quoted(IS_STRING)} {any_text}"
            else:
                value = f"{quoted(IS_STRING)} ({' | '.join(map(quoted, parameter.choices))}) {end}"
            if parameter.is_nullable:
                value += f" | {quoted(IS_JSON + 'null')} {end}"
            return f'{start} {quoted(parameter.key)} ({value}) "\\n"'

        free = rf'{start} /[^"\n]+/ ({quoted(IS_STRING)} | {quoted(IS_JSON)}) {any_text} "\n"'
        parameters = parameters_rule(tool, is_enforced, writer, tags, free)
        opening = writer.literal(f'{self._invoke}{tool.name}">\n')
        return f'{opening} {parameters} {writer.literal(self._end_invoke)} "\\n"'

    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        return f'"\\n" {call}{"" if is_single else "+"} {writer.literal(self._closer)}'

    def write_calls(self, calls: Sequence[Json]) -> str:
        lines = list(self.openers)
        for call in calls:
            lines.append(f'{self._invoke}{call["name"]}">')
            for key, value in call["arguments"].items():
                text = IS_STRING + value if isinstance(value, str) else IS_JSON + dump(value)
                lines.append(f"{self._parameter}{key}{text}{self._end_parameter}")
            lines.append(self._end_invoke)
        return "\n".join([*lines, self._closer])
