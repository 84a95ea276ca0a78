"""Writes the one grammar that a request's constraint, tools and reasoning amount to."""

from pdmesh.errors import invalid

from ..request import Request, Tools
from .constraints import constraint_rule
from .lark import ANY_TEXT, LarkWriter
from .parsers.formats import CallFormat, OutputFormat
from .tokenizer import Tokenizer

GAP = r"/\n{1,2}/"


def is_constrained(request: Request) -> bool:
    tools = request.tools
    is_strict = any(tool.is_strict for tool in tools.callable)
    return request.constraint is not None or tools.is_forced or is_strict


def grammar_field(request: Request) -> str:
    """Returns the name of the parameter that a constrained request's grammar comes from."""
    is_from_tools = request.constraint is None or request.tools.is_forced
    return "tools" if is_from_tools else request.constraint_field


def write_grammar(request: Request, output_format: OutputFormat, tokenizer: Tokenizer) -> str:
    field = grammar_field(request)
    if request.ignore_eos:
        raise invalid("ignore_eos", f"it can't be used with {field}, which decides where text ends")
    writer = LarkWriter(tokenizer, output_format.markers, field)
    body = writer.rule(_body(request, output_format.calls, writer))
    return writer.grammar(f"{_thought(output_format, writer)} {body}")


def _body(request: Request, calls: CallFormat | None, writer: LarkWriter) -> str:
    tools = request.tools
    answer = ""
    if request.constraint is not None and not tools.is_forced:
        answer = constraint_rule(request.constraint, writer)
    if calls is None:
        return answer
    is_single = tools.is_forced or not tools.is_parallel
    rest = writer.rule(calls.calls_rule(_call(calls, tools, writer), is_single, writer))
    openers = " | ".join(map(writer.literal, calls.openers))
    block = f"({openers})? {rest}" if calls.bare_start else f"({openers}) {rest}"
    if tools.is_forced:
        return block
    if answer:
        return f"{answer} | ({block} {GAP}?)+"
    # Text can't begin as a call without an opener does.
    text = rf"/\s*([^\s\{calls.bare_start}](.|\n)*)?/" if calls.bare_start else ANY_TEXT
    openings = " | ".join(writer.text_until(opener, text) for opener in calls.openers)
    mixed = f"(({openings}) {rest})* {text}"
    return f"{rest} | {mixed}" if calls.bare_start else mixed


def _call(calls: CallFormat, tools: Tools, writer: LarkWriter) -> str:
    rules = []
    for tool in tools.callable:
        with writer.blaming("tools", f" in the parameters of {tool.name}"):
            rules.append(calls.call_rule(tool, tools.is_enforced(tool), writer))
    return writer.rule(" | ".join(rules))


def _thought(output_format: OutputFormat, writer: LarkWriter) -> str:
    reasoning = output_format.reasoning
    if reasoning is None:
        return ""
    rest = f"{writer.text_until(reasoning.end)} {GAP}?"
    if output_format.begins_in_thought:
        return rest
    return f"({writer.literal(reasoning.start)} {rest})?"
