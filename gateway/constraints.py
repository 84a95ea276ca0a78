"""Writes the one grammar that a request's schema and tools amount to."""

import json

from pdmesh.engine.grammars import GrammarError, Grammars
from pdmesh.engine.sampling import MAX_GRAMMAR_CHARACTERS
from pdmesh.errors import invalid

from .parts import END_THINK, THINK, Thinking
from .request import Json, Request, Tool, Tools
from .tool_calls import CLOSE, OPEN

# With free white space, a weak model can fill its answer with nothing else.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def is_constrained(request: Request) -> bool:
    tools = request.chat.tools if request.chat else Tools()
    is_strict = any(tool.is_strict for tool in tools.callable)
    return request.json_schema is not None or tools.is_forced or is_strict


def grammar_of(request: Request, thinking: Thinking, grammars: Grammars) -> str:
    """It blocks while the grammar is compiled, which is what checks it."""
    tools = request.chat.tools if request.chat else Tools()
    field = "tools" if request.json_schema is None or tools.is_forced else request.schema_field
    if request.ignore_eos:
        raise invalid("ignore_eos", f"it can't be used with {field}, which decides where text ends")
    try:
        grammar = _Writer(grammars).write(request.json_schema, tools, thinking)
    except GrammarError as error:
        raise invalid(field, str(error)) from None
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(field, f"its schemas may have at most {MAX_GRAMMAR_CHARACTERS} characters")
    if reason := grammars.prepare(grammar):
        raise invalid(field, f"the schema can't be enforced: {reason}")
    return grammar


class _Writer:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._rules = [r"TEXT: /(.|\n)*/", r"GAP: /\n{1,2}/"]

    def write(self, schema: Json | None, tools: Tools, thinking: Thinking) -> str:
        if tools.callable:
            self._rules.append("call: " + " | ".join(_call(t, tools) for t in tools.callable))
        if tools.is_forced:
            body = "call"
        elif not tools.callable:
            body = _json(schema or {})
        else:
            rest = f'"\\n" call "\\n" {self._marker(CLOSE)}'
            if schema is None:
                body = f"({self._text_until(OPEN)} {rest})* TEXT"
            else:
                body = f"{_json(schema)} | ({self._marker(OPEN)} {rest} GAP?)+"
        thought = ""
        if thinking is not Thinking.OFF:
            thought = f"{self._text_until(END_THINK)} GAP?"
        if thinking is Thinking.OPTIONAL:
            thought = f"({self._marker(THINK)} {thought})?"
        return "\n".join([f"start: {thought} body", f"body: {body}", *self._rules])

    def _marker(self, text: str) -> str:
        token = self._grammars.special_token(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def _text_until(self, marker: str) -> str:
        if self._grammars.special_token(marker) is not None:
            return f"TEXT {self._marker(marker)}"
        name = f"until_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: TEXT {self._marker(marker)}")
        return name


def _call(tool: Tool, tools: Tools) -> str:
    is_checked = tool.is_strict or tools.is_forced
    schema = {"type": "object"} | (tool.parameters or NO_ARGUMENTS if is_checked else {})
    opening = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
    return f'{opening} {_json(schema)} "}}"'


def _json(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": SPACING})
