"""Translates a grammar in GBNF, llama.cpp's notation, into llguidance's Lark syntax.

llguidance has a converter, but it garbles escapes, and its time grows as the square of the rules.
Each rule stays on its line, so that llguidance's errors give the client's line numbers.
"""

import contextlib
import graphlib
import re
from dataclasses import dataclass, field

from ..limits import MAX_QUOTED_CHARACTERS
from .lark import quoted
from .patterns import ANY_CHARACTER, escaped

SPACE = r"(?:\s|#[^\n]*)*+"
RULE_START = re.compile(rf"{SPACE}[\w-]+\s*::=")
PIECE = re.compile(
    rf"""(?P<space>{SPACE.replace("#", "[#]")})(?:
        (?P<head>[\w-]++)\s*::= | (?P<name>[\w-]+)
        | "(?P<text>(?:\\.|[^"\\])*+)" | \[(?P<characters>(?:\\.|[^\]\\])*+)\]
        | (?P<operator>[()|*+?]|\{{[\d, ]*\}}) | (?P<other>.) | \Z
    )""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
SURROGATES = range(0xD800, 0xE000)
MAX_CODE_POINT = 0x10FFFF


class GrammarError(Exception):
    """A client's grammar is malformed."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}")


@dataclass(frozen=True)
class _Reference:
    name: str
    line: int


@dataclass
class _Rule:
    line: int
    pieces: list[str | _Reference] = field(default_factory=list)

    @property
    def references(self) -> list[_Reference]:
        return [piece for piece in self.pieces if isinstance(piece, _Reference)]


def is_gbnf(source: str) -> bool:
    return RULE_START.match(source) is not None


def gbnf_to_lark(source: str) -> str:
    rules = _read_rules(source)
    if "root" not in rules:
        raise GrammarError(1, "there is no rule named root")
    for rule in rules.values():
        for reference in rule.references:
            if reference.name not in rules:
                name = reference.name[:MAX_QUOTED_CHARACTERS]
                raise GrammarError(reference.line, f"there is no rule named {name}")
    # A terminal is one regular expression, which is far quicker to follow than a rule.
    terminals = _regular_rules(rules)
    names = {
        name: f"T{index}" if name in terminals else f"r{index}" for index, name in enumerate(rules)
    }
    lines: list[str] = []
    for name, rule in rules.items():
        lines += [""] * (rule.line - 1 - len(lines))
        body = (names[p.name] if isinstance(p, _Reference) else p for p in rule.pieces)
        lines.append(f"{names[name]}: {' '.join(body)}")
    return "\n".join([*lines, f"start: {names['root']}"])


def _read_rules(source: str) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    rule = _Rule(1)
    next_line = 1
    for found in PIECE.finditer(source):
        line = next_line + found["space"].count("\n")
        next_line += found[0].count("\n")
        if (name := found["head"]) is not None:
            if name in rules:
                raise GrammarError(line, f"{name[:MAX_QUOTED_CHARACTERS]} is defined twice")
            rule = rules[name] = _Rule(line)
        elif found.lastgroup != "space":
            rule.pieces.append(_piece(found, line))
    return rules


def _piece(found: re.Match[str], line: int) -> str | _Reference:
    if found["name"]:
        return _Reference(found["name"], line)
    if found["text"] is not None:
        return quoted("".join(_decoded(each, line) for each in CHARACTER.findall(found["text"])))
    if found["characters"] is not None:
        return f"/[{_class_body(found['characters'], line)}]/"
    if found["other"] == ".":
        return f"/{ANY_CHARACTER}/"
    if found["other"]:
        problem = "is never closed" if found["other"] in '"[' else "is not GBNF"
        raise GrammarError(line, f"{found['other']} {problem}")
    return found["operator"]


def _class_body(characters: str, line: int) -> str:
    body = "^" if characters.startswith("^") else ""
    spellings = CHARACTER.findall(characters.removeprefix("^"))[::-1]
    if not spellings:
        return r"\s\S" if body else r"^\s\S"
    parts = [body]
    while spellings:
        parts.append(escaped(_decoded(spellings.pop(), line)))
        if len(spellings) > 1 and spellings[-1] == "-":
            spellings.pop()
            parts.append(f"-{escaped(_decoded(spellings.pop(), line))}")
    return "".join(parts)


def _decoded(spelling: str, line: int) -> str:
    if len(spelling) == 1:
        return spelling
    letter = spelling[1]
    if len(spelling) > 2:
        code = int(spelling[2:], 16)
        if code <= MAX_CODE_POINT and code not in SURROGATES:
            return chr(code)
    elif letter in ESCAPES or not letter.isalnum():
        return ESCAPES.get(letter, letter)
    raise GrammarError(line, f"{spelling} stands for no character")


def _regular_rules(rules: dict[str, _Rule]) -> set[str]:
    """Returns the rules from which no recursion can be reached."""
    uses = {name: [each.name for each in rule.references] for name, rule in rules.items()}
    sorter = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()  # It still yields the rules that no cycle holds up.
    regular: set[str] = set()
    while ready := sorter.get_ready():
        regular.update(ready)
        sorter.done(*ready)
    return regular
