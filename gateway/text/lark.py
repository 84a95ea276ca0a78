"""The pieces of a grammar in llguidance's Lark syntax, for one tokenizer."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pdmesh.errors import RequestError, invalid
from pdmesh.sampling.params import MAX_GRAMMAR_CHARACTERS

from ..jobs import report_size
from ..request import Json
from .markers import any_of
from .schema_document import Effort, SchemaDocument
from .schemas import JsonRules, compact
from .tokenizer import Tokenizer

ANY_TEXT = r"/(.|\n)*/"
NO_FORCING = '%llguidance {"no_forcing": true}'
"""By default, text that must come next is allowed only in the tokens that the tokenizer gives it.
If that text spells a special token, llguidance forces that token, and then refuses it."""
MARKER_SHAPE = re.compile(r"<[^<>]{1,64}>|\[[^\[\]]{1,64}\]")


class LarkWriter:
    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str], field: str) -> None:
        """`field` is the client's name for what the grammar is made from."""
        self._field = field
        self._owner = ""
        self._token_ids = {
            marker: tokenizer.marker_ids[marker]
            for marker in markers
            if marker in tokenizer.marker_ids
        }
        self._all_markers = tokenizer.marker_ids.keys()
        self._may_spell_marker = False
        self._own_tokens = re.compile(f"({any_of(self._token_ids)})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._num_characters = 0
        self._num_input_characters = 0
        self._effort = Effort()

    @contextmanager
    def blaming(self, field: str, owner: str = "") -> Iterator[None]:
        """Errors within name this field, and say `owner` after a place in a schema."""
        outer = self._field, self._owner
        self._field = field
        self._owner = owner
        try:
            yield
        finally:
            self._field, self._owner = outer

    def error(self, reason: str) -> RequestError:
        return invalid(self._field, reason)

    def count_input(self, num_characters: int) -> None:
        """This must precede any work on that much more of what the client sent."""
        self._num_input_characters += num_characters
        self._check_total(self._num_input_characters)

    def grammar(self, start: str) -> str:
        self._add_line(f"start: {start}")
        if self._may_spell_marker:
            self._add_line(NO_FORCING)
        return "\n".join(self._lines)

    def rule(self, body: str, attribute: str = "") -> str:
        """Returns the name of a rule with this body."""
        key = body, attribute
        if key not in self._names:
            self._names[key] = f"rule_{len(self._names)}"
            self._add_line(f"{self._names[key]}{attribute}: {body}")
        return self._names[key]

    def clients_rule(self, name: str, body: str) -> str:
        """Adds a rule whose text the client wrote, and which could spell anything."""
        self._may_spell_marker = True
        self._add_line(f"{name}: {body}")
        return name

    def json(self, schema: Json, is_strict: bool) -> str:
        return self.rule(self.json_rules(schema, is_strict).rule(schema))

    def json_rules(self, root: Json, is_strict: bool) -> JsonRules:
        text = compact(root)
        self.count_input(len(text))
        if not self._all_markers.isdisjoint(MARKER_SHAPE.findall(text)):
            self._may_spell_marker = True
        document = SchemaDocument(root, text, self._field, self._owner)
        return JsonRules(document, is_strict, self._effort, self._check_room)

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
        self._check_room(len(line) + 1)
        self._num_characters += len(line) + 1
        self._lines.append(line)

    def _check_room(self, num_characters: int) -> None:
        self._check_total(self._num_characters + num_characters)

    def _check_total(self, num_characters: int) -> None:
        if num_characters > MAX_GRAMMAR_CHARACTERS:
            raise self.error(
                f"its schemas may have at most {MAX_GRAMMAR_CHARACTERS} characters, as sent and "
                "as one grammar, and so may its choices, regex or grammar"
            )
        report_size(num_characters)


def quoted(text: str) -> str:
    """Lark's strings are JSON's, except that they can't hold a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
