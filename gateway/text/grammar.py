"""Writes the one grammar that a request's schema and tools amount to, and checks it."""

import hashlib
import json
from collections import OrderedDict
from pathlib import Path

from pdmesh.errors import GRAMMAR_FIELD, Code, RequestError, invalid
from pdmesh.sampling.grammars import GATEWAY_POLICY, Grammars
from pdmesh.sampling.params import MAX_GRAMMAR_CHARACTERS

from ..request import Json, Request, Tool, Tools
from .output_parser import END_THINK, THINK, Thinking
from .tokenizer import Tokenizer
from .tool_calls import CALL_END, CALL_START

# With free white space, a weak model can fill its answer with nothing else.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
MAX_REMEMBERED_GRAMMARS = 4096


def is_constrained(request: Request) -> bool:
    tools = request.tools
    is_strict = any(tool.is_strict for tool in tools.callable)
    return request.json_schema is not None or tools.is_forced or is_strict


def grammar_field(request: Request) -> str:
    """Returns the name of the parameter that a constrained request's grammar comes from."""
    is_from_tools = request.json_schema is None or request.tools.is_forced
    return "tools" if is_from_tools else request.schema_field


def as_client_error(error: RequestError, request: Request) -> RequestError:
    """Rewords an error that has GRAMMAR_FIELD, which is no field of any client's API."""
    if error.field != GRAMMAR_FIELD:
        return error
    if error.code is not Code.INVALID:  # It is `non_finite_logits`.
        return RequestError(Code.INTERNAL, str(error))
    reason = str(error).removeprefix(f"{GRAMMAR_FIELD}: ")
    return invalid(grammar_field(request), f"the schema can't be enforced: {reason}")


class GrammarChecker:
    def __init__(self, folder: Path, vocab_size: int, tokenizer: Tokenizer) -> None:
        self._grammars = Grammars(folder, vocab_size, GATEWAY_POLICY)
        self._tokenizer = tokenizer
        self._accepted: OrderedDict[bytes, None] = OrderedDict()
        """The digests of the grammars that have compiled, oldest first."""

    async def grammar_of(self, request: Request, thinking: Thinking) -> str:
        """Returns a grammar in Lark syntax that is known to compile within the limits."""
        grammar = write_grammar(request, thinking, self._tokenizer)
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest not in self._accepted:
            try:
                await self._grammars.prepare(grammar)
            except RequestError as error:
                raise as_client_error(error, request) from None
            self._accepted[digest] = None
            if len(self._accepted) > MAX_REMEMBERED_GRAMMARS:
                self._accepted.popitem(last=False)
        return grammar


def write_grammar(request: Request, thinking: Thinking, tokenizer: Tokenizer) -> str:
    field = grammar_field(request)
    if request.ignore_eos:
        raise invalid("ignore_eos", f"it can't be used with {field}, which decides where text ends")
    grammar = _GrammarWriter(tokenizer).write(request.json_schema, request.tools, thinking)
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(field, f"its schemas may have at most {MAX_GRAMMAR_CHARACTERS} characters")
    return grammar


class _GrammarWriter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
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

    def _special_token(self, marker: str) -> int | None:
        """To llguidance, a marker that has a token of its own is special, whatever its flags."""
        token_ids = self._tokenizer.encode(marker, add_special_tokens=False)
        return token_ids[0] if len(token_ids) == 1 else None

    def _marker(self, text: str) -> str:
        """A grammar must name a special token by its id, and can spell any other marker."""
        token = self._special_token(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def _text_until(self, marker: str) -> str:
        if self._special_token(marker) is not None:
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
