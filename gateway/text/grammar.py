"""Writes the one grammar that a request's schema and tools amount to."""

import json

from pdmesh.errors import invalid
from pdmesh.sampling.grammars import GrammarError, Grammars
from pdmesh.sampling.params import MAX_GRAMMAR_CHARACTERS

from ..request import Json, Request, Tool, Tools
from .output_parser import END_THINK, THINK, Thinking
from .tool_calls import CALL_END, CALL_START

# With free white space, a weak model can fill its answer with nothing else.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def is_constrained(request: Request) -> bool:
    tools = request.tools
    is_strict = any(tool.is_strict for tool in tools.callable)
    return request.json_schema is not None or tools.is_forced or is_strict


def grammar_field(request: Request) -> str:
    """Returns the name of the parameter that a constrained request's grammar comes from."""
    is_from_tools = request.json_schema is None or request.tools.is_forced
    return "tools" if is_from_tools else request.schema_field


def grammar_of(request: Request, thinking: Thinking, grammars: Grammars) -> str:
    """Returns a grammar in Lark syntax. It blocks while compiling, which checks the grammar."""
    tools = request.tools
    field = grammar_field(request)
    if request.ignore_eos:
        raise invalid("ignore_eos", f"it can't be used with {field}, which decides where text ends")
    try:
        grammar = _GrammarWriter(grammars).write(request.json_schema, tools, thinking)
    except GrammarError as error:
        raise invalid(field, str(error)) from None
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(field, f"its schemas may have at most {MAX_GRAMMAR_CHARACTERS} characters")
    if reason := grammars.prepare(grammar):
        raise invalid(field, f"the schema can't be enforced: {reason}")
    return grammar


class _GrammarWriter:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._rules = [r"TEXT: /(.|\n)*/", r"GAP: /\n{1,2}/"]

    def write(self, schema: Json | None, tools: Tools, thinking: Thinking) -> str:
        if tools.callable:
            calls = [_call_rule(tool, tools) for tool in tools.callable]
            self._rules.append("call: " + " | ".join(calls))
        body = self._body(schema, tools)
        reasoning = self._reasoning(thinking)
        return "\n".join([f"start: {reasoning} body", f"body: {body}", *self._rules])

    def _body(self, schema: Json | None, tools: Tools) -> str:
        if tools.is_forced:
            return "call"
        if not tools.callable:
            return _json_rule(schema or {})
        rest_of_call = f'"\\n" call "\\n" {self._marker(CALL_END)}'
        if schema is None:
            return f"({self._text_until(CALL_START)} {rest_of_call})* TEXT"
        return f"{_json_rule(schema)} | ({self._marker(CALL_START)} {rest_of_call} GAP?)+"

    def _reasoning(self, thinking: Thinking) -> str:
        if thinking is Thinking.OFF:
            return ""
        reasoning = f"{self._text_until(END_THINK)} GAP?"
        if thinking is Thinking.OPTIONAL:
            return f"({self._marker(THINK)} {reasoning})?"
        return reasoning

    def _marker(self, text: str) -> str:
        """A grammar must name a special token by its id, and can spell any other marker."""
        token = self._grammars.special_token(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def _text_until(self, marker: str) -> str:
        if self._grammars.special_token(marker) is not None:
            return f"TEXT {self._marker(marker)}"
        name = f"until_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: TEXT {self._marker(marker)}")
        return name


def _call_rule(tool: Tool, tools: Tools) -> str:
    schema: Json = {"type": "object"}
    if tool.is_strict or tools.is_forced:
        schema |= tool.parameters or NO_ARGUMENTS
    opening = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
    return f'{opening} {_json_rule(schema)} "}}"'


def _json_rule(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": SPACING})
