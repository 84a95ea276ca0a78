"""The pieces of a grammar in llguidance's Lark syntax, for one tokenizer."""

import json
import re
from collections.abc import Iterable

from pdmesh.errors import invalid
from pdmesh.sampling.params import MAX_GRAMMAR_CHARACTERS

from ..jobs import report_size
from ..request import Json
from .markers import any_of
from .schemas import json_rule
from .tokenizer import Tokenizer

ANY_TEXT = r"/(.|\n)*/"


class LarkWriter:
    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str], field: str) -> None:
        """`field` is the client's name for what the grammar is made from."""
        self.field = field
        self._token_ids = {
            marker: tokenizer.marker_ids[marker]
            for marker in markers
            if marker in tokenizer.marker_ids
        }
        self._own_tokens = re.compile(f"({any_of(self._token_ids)})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._num_characters = 0

    def grammar(self, start: str) -> str:
        self._add_line(f"start: {start}")
        return "\n".join(self._lines)

    def rule(self, body: str, attribute: str = "") -> str:
        """Returns the name of a rule with this body."""
        key = body, attribute
        if key not in self._names:
            self._names[key] = f"rule_{len(self._names)}"
            self._add_line(f"{self._names[key]}{attribute}: {body}")
        return self._names[key]

    def json(self, schema: Json, is_strict: bool) -> str:
        return self.rule(json_rule(schema, is_strict, self.field))

    def literal(self, text: str) -> str:
        """A marker that has a token of its own must be named by its id."""
        pieces = filter(None, self._own_tokens.split(text))
        return " ".join(map(self._piece, pieces))

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches text of the pattern `text`, up to and with the first marker."""
        spelled, *rest = self._own_tokens.split(marker, maxsplit=1)
        if not rest:
            return self.rule(f"{text} {quoted(marker)}", "[lazy]")
        # One terminal has the text and the marker's beginning, so the lexer needn't part them.
        terminal = f"TEXT_{len(self._lines)}"
        self._add_line(f"{terminal}: {text} {quoted(spelled) if spelled else ''}")
        return f"{terminal} {self.literal(''.join(rest))}"

    def _piece(self, text: str) -> str:
        return f"<[{self._token_ids[text]}]>" if text in self._token_ids else quoted(text)

    def _add_line(self, line: str) -> None:
        self._num_characters += len(line) + 1
        if self._num_characters > MAX_GRAMMAR_CHARACTERS:
            reason = f"its schemas may have at most {MAX_GRAMMAR_CHARACTERS} characters"
            raise invalid(self.field, reason)
        report_size(self._num_characters)
        self._lines.append(line)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
