"""Writes the rule for what a client wants an answer's text to follow."""

import re

from llguidance import regex_to_lark

from ..limits import MAX_QUOTED_CHARACTERS
from ..request import Choices, Constraint, Grammar, JsonSchema, Regex
from .gbnf import GrammarError, gbnf_to_lark, is_gbnf
from .lark import LarkWriter, quoted
from .patterns import translate_whole

CHOICES_RULE = "CHOICES"
REGEX_RULE = "REGEX"
GRAMMAR_RULE = "grammar"
SUBJECTS = {CHOICES_RULE: "the choices", REGEX_RULE: "the regex", GRAMMAR_RULE: "the grammar"}

LARK_PIECE = re.compile(
    r"""(?:\#|//)[^\n]* | "(?:\\.|[^"\\\n])*+" | /(?:\\.|[^/\\])++/
    | '(?P<single_quoted>(?:\\.|[^'\\\n])*+)'
    | %llguidance\s*\{\s*\} | ^[ \t]*[?!]?(?P<head>[a-z_][\w-]*+)(?=[ \t]*[:\[.])
    | (?P<foreign><[^<>\s]++>|@[\w-]*|%llguidance|\b(?:temperature|stop)(?=\s*=))
    | (?P<brace>[{}]) | (?P<unclosed>["/'])""",
    re.VERBOSE | re.MULTILINE,
)
"""It passes over comments, strings and patterns just as llguidance's lexer does."""


def constraint_rule(constraint: Constraint, writer: LarkWriter) -> str:
    """It must be the writer's first rule, so that a client's grammar keeps its line numbers."""
    match constraint:
        case JsonSchema(schema, is_strict):
            return writer.json(schema, is_strict)
        case Choices(texts):
            if not texts:
                raise writer.error("there must be at least one choice")
            writer.count_input(len(texts))
            writer.count_input(sum(map(len, texts)))
            return writer.clients_rule(CHOICES_RULE, " | ".join(map(quoted, dict.fromkeys(texts))))
        case Regex(pattern):
            writer.count_input(len(pattern))
            return writer.clients_rule(REGEX_RULE, _regex(pattern, writer))
        case Grammar(source):
            writer.count_input(len(source))
            try:
                lark = gbnf_to_lark(source) if is_gbnf(source) else _confined(source)
            except GrammarError as error:
                raise writer.error(f"the grammar can't be enforced: {error}") from None
            # A nested grammar has names of its own, and its `%ignore` ends where it does.
            return writer.clients_rule(GRAMMAR_RULE, f"%lark {{{lark}\n}}")


def subject_of(grammar: str) -> str:
    """Returns the client's word for what a whole grammar was made from."""
    return next((v for name, v in SUBJECTS.items() if grammar.startswith(f"{name}:")), "the schema")


def _regex(pattern: str, writer: LarkWriter) -> str:
    translation = translate_whole(pattern)
    if translation.obstacle:
        raise writer.error(f"the regex can't be enforced: it has {translation.obstacle}")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise writer.error("the regex can't be enforced: it ends with a lone backslash")
    return f"/{regex_to_lark(translation.patterns[0], 'dw')}/" if pattern else '""'


def _confined(source: str) -> str:
    """Returns a Lark grammar that can't end the braces around it, and that describes only text."""
    depth = 0
    heads: list[str] = []

    def fail(position: int, reason: str) -> GrammarError:
        return GrammarError(source.count("\n", 0, position) + 1, reason)

    def check(found: re.Match[str]) -> str:
        nonlocal depth
        if found["single_quoted"] is not None:
            return _double_quoted(found["single_quoted"])
        if found["foreign"]:
            raise fail(found.start(), _why_foreign(found["foreign"][:MAX_QUOTED_CHARACTERS]))
        if found["unclosed"]:
            raise fail(found.start(), f"{found[0]} is never closed")
        if found["brace"]:
            depth += 1 if found["brace"] == "{" else -1
            if depth < 0:
                raise fail(found.start(), "} closes nothing")
        if found["head"] and not depth:
            heads.append(found["head"])
        return found[0]

    lark = LARK_PIECE.sub(check, source)
    if depth:
        raise fail(len(source), "{ is never closed")
    if not heads:
        raise fail(0, 'expected a rule, such as root ::= "a" in GBNF or start: "a" in Lark')
    return lark if "start" in heads else f"{lark}\nstart: {heads[0]}"


def _double_quoted(text: str) -> str:
    swaps = {"\\'": "'", '"': r"\""}
    return '"' + re.sub(r'\\.|"', lambda found: swaps.get(found[0], found[0]), text) + '"'


def _why_foreign(piece: str) -> str:
    if piece.startswith("<"):
        return f"{piece} would name a special token; put text in quotes, and a rule's name bare"
    return f"{piece} is not supported"
