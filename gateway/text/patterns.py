"""Rewrites a client's regular expression as patterns that llguidance can follow.

llguidance takes Rust's syntax, which has no lookaround, word boundary or backreference, and has
anchors only at a pattern's ends. Nothing here runs a client's pattern.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

ANY_CHARACTER = r"[\s\S]"
QUANTIFIER = re.compile(r"(?:[*+?]|\{ *\d+ *(?:, *\d* *)?\}|\{,\d+\})")
ESCAPE = r"\\(?:[pPxuU]\{[^{}]*\}|[pP].|x..|u....|U.{8}|k<\w+>|[1-9]\d*|.?)"
NESTED_CLASS = re.compile(
    r"\[(?=(?:\\.|[^\[\]\\]){0,64}+\[)"
    r"(?:\\.|[^\[\]\\]|\[(?:\\.|[^\[\]\\]){1,64}+\]){1,64}+\]"
)
"""pydantic's patterns are Rust's, whose classes nest. Elsewhere a `[` in a class is literal."""
PIECE = re.compile(
    rf"""{ESCAPE} | {NESTED_CLASS.pattern}
    | \[\^\](?=[*+?{{$)]|\Z)
    | \[\^?\]?(?:\\.?|[^\]])*+\]?
    | \(\?P=\w+\) | \(\?[a-zA-Z-]+\) | \((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:|>))?
    | {QUANTIFIER.pattern.replace(" ", "[ ]")} | [\w ]+(?![*+?{{]) | .""",
    re.VERBOSE | re.DOTALL,
)
CLASS_PIECE = re.compile(rf"\\[dswDSW]-|{ESCAPE}|\[")
FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
MAX_LOOKAHEADS = 5
"""llguidance gives up on a string that must match many more patterns than this."""
SPELLINGS = {
    r"\A": "^",
    r"\z": "$",
    r"\Z": "$",
    r"\0": r"\x00",
    r"\<": "<",
    r"\>": ">",
    "[^]": ANY_CHARACTER,
    "{": r"\{",
}
CLASS_SPELLINGS = {r"\b": r"\x08", r"\0": r"\x00", r"\<": "<", r"\>": ">", "[": r"\["}


@dataclass(frozen=True)
class Translation:
    patterns: list[str]
    """A text that the client's pattern matches is matched by all of these."""
    obstacle: str = ""
    """What had to be left out, if they match other texts too."""


def escaped(text: str) -> str:
    """Returns a pattern for exactly this text. It may also stand in a character class."""
    return re.sub(r"[^0-9A-Za-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def translate_search(pattern: str) -> Translation:
    """Takes a pattern that may match any part of a text, as JSON Schema's do."""
    translations = [_translate(pieces) for pieces in _split_lookaheads(_pieces(pattern))]
    return Translation(
        [each for translation in translations for each in translation.patterns],
        max(translation.obstacle for translation in translations),
    )


def translate_whole(pattern: str) -> Translation:
    """Takes a pattern that must match a whole text, and gives one pattern."""
    return _translate(_pieces(pattern))


def _pieces(pattern: str) -> list[str]:
    return [_respelled(piece) for piece in PIECE.findall(pattern)]


def _respelled(piece: str) -> str:
    """Returns Rust's spelling of what JavaScript or Python spells otherwise."""
    if piece in SPELLINGS:
        return SPELLINGS[piece]
    if piece.startswith("[") and not NESTED_CLASS.fullmatch(piece):
        return "[" + CLASS_PIECE.sub(_respelled_in_class, piece[1:])
    if piece.startswith("\\") and not piece.isascii():
        return piece[1:]
    return piece.replace("{,", "{0,") if piece.startswith("{,") else piece


def _respelled_in_class(found: re.Match[str]) -> str:
    piece = found[0]
    if re.fullmatch(r"\\[dswDSW]-", piece):
        return piece[:2] + r"\-"
    return CLASS_SPELLINGS.get(piece, piece)


def _opens(piece: str) -> bool:
    return piece.startswith("(") and not piece.endswith(")")


def _group_ends(pieces: list[str]) -> dict[int, int]:
    """Returns the index of each group's closing piece, by that of its opening one."""
    ends = {}
    starts = []
    for index, piece in enumerate(pieces):
        if _opens(piece):
            starts.append(index)
        elif piece == ")" and starts:
            ends[starts.pop()] = index
    return ends


def _is_quantifier(pieces: list[str], index: int) -> bool:
    return index < len(pieces) and QUANTIFIER.fullmatch(pieces[index]) is not None


def _split_lookaheads(pieces: list[str]) -> Iterator[list[str]]:
    """A lookahead at the start of the text is a pattern of its own, which must match too."""
    ends = _group_ends(pieces)
    index = 0
    while index < len(pieces) and pieces[index] != "|":
        index = ends.get(index, index) + 1
    if pieces[:2] != ["^", "(?="] or index < len(pieces):
        yield pieces
        return
    index = 1
    for _ in range(MAX_LOOKAHEADS):
        if index not in ends or pieces[index] != "(?=" or _is_quantifier(pieces, ends[index] + 1):
            break
        yield ["^", "(?:", *pieces[index + 1 : ends[index] + 1]]
        index = ends[index] + 1
    yield ["^", *pieces[index:]]


def _translate(pieces: list[str]) -> Translation:
    ends = _group_ends(pieces)
    kept = []
    obstacle = ""
    index = 0
    while index < len(pieces):
        piece = pieces[index]
        if piece in LOOKAROUNDS and index in ends:
            obstacle = "a lookahead or lookbehind"
            index = ends[index]
            piece = "(?:)"
        elif piece in (r"\b", r"\B"):
            obstacle = "a word boundary"
            piece = "(?:)"
        elif piece.startswith(("\\", "(?P=")) and re.match(r"\\[1-9k]|\(", piece):
            obstacle = "a backreference"
            piece = f"(?:{ANY_CHARACTER}*)"
        elif piece == "(?>":
            obstacle = "an atomic group"
            piece = "(?:"
        elif piece.startswith(r"\u") and re.search(r"\\u[dD][89abAB]", piece):
            return Translation([""], "half of a surrogate pair")
        kept.append(piece)
        index += 1
    for stray in _stray_anchors(kept):
        obstacle = obstacle or "an anchor that is not at its start or end"
        kept[stray] = "(?:)"
    return Translation(["".join(kept)], obstacle)


def _stray_anchors(pieces: list[str]) -> list[int]:
    if "^" not in pieces[1:] and "$" not in pieces[:-1]:
        return []
    ends = _group_ends(pieces)
    repeated = {
        index
        for start, end in ends.items()
        if _is_quantifier(pieces, end + 1)
        for index in (start, end)
    }
    indices = range(len(pieces))
    return [
        *_strays(pieces, indices, "^", set(ends), set(ends.values()), repeated),
        *_strays(pieces, indices[::-1], "$", set(ends.values()), set(ends), repeated),
    ]


def _strays(
    pieces: list[str],
    order: range,
    anchor: str,
    entries: set[int],
    exits: set[int],
    repeated: set[int],
) -> Iterator[int]:
    """Walks in from one end, and yields the anchors before which any text may have matched."""
    is_at_end = True
    groups_at_end = [True]
    for index in order:
        piece = pieces[index]
        if index in entries:
            is_at_end = is_at_end and index not in repeated
            groups_at_end.append(is_at_end)
        elif index in exits:
            groups_at_end.pop()
            is_at_end = False
        elif piece == "|":
            is_at_end = groups_at_end[-1]
        elif piece == anchor:
            if not is_at_end:
                yield index
        elif not (piece == "(?:)" or FLAGS.fullmatch(piece)):
            is_at_end = False
