"""Writes the schema of exactly the values that a given schema rules out, without `not`."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..request import Json
from .patterns import escaped
from .schema_document import STEP_EFFORT, TYPES, Effort, Schema, SchemaDocument, type_names
from .schema_overlap import as_value

MAX_DEPTH = 16
OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
OPPOSITE_SIZES = {
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


class NoNegationError(Exception):
    """No keyword that llguidance has can say the opposite."""


class Negator:
    def __init__(self, document: SchemaDocument, effort: Effort) -> None:
        self._document = document
        self._effort = effort

    def negate(self, schema: Schema, depth: int = 0) -> Schema:
        self._effort.spend()
        if isinstance(schema, bool):
            return not schema
        if depth > MAX_DEPTH:
            raise NoNegationError
        keywords = self._document.keywords(schema)
        options = [
            option for keyword in keywords for option in self._ways_to_break(schema, keyword, depth)
        ]
        return {"anyOf": options} if options else False

    def _ways_to_break(self, schema: Json, keyword: str, depth: int) -> Iterator[Schema]:
        keywords = self._document.keywords(schema)
        value = keywords[keyword]
        self._effort.spend()
        if keyword == "type":
            names = type_names(keywords)
            if "integer" in names and "number" not in names:
                # If the integers are listed too, any other number breaks that list.
                if not _lists_only_integers(keywords):
                    raise NoNegationError
                names.append("number")
            yield {"type": [name for name in TYPES if name not in names]}
        elif keyword in ("const", "enum"):
            yield {"anyOf": list(self._other_values([value] if keyword == "const" else value))}
        elif keyword == "required":
            for key in value:
                self._effort.spend(STEP_EFFORT + len(key))
                yield {"type": "object", "properties": {key: False}}
        elif keyword == "properties":
            for key, each in value.items():
                self._effort.spend(2 * len(key))
                if opposite := self.negate(each, depth + 1):
                    yield {"type": "object", "properties": {key: opposite}, "required": [key]}
        elif keyword in OPPOSITE_BOUNDS and not isinstance(value, bool):
            yield {"type": "number", OPPOSITE_BOUNDS[keyword]: value}
        elif keyword in OPPOSITE_SIZES:
            kind, opposite_keyword, step = OPPOSITE_SIZES[keyword]
            if value + step >= 0:
                yield {"type": kind, opposite_keyword: value + step}
        elif keyword == "allOf":
            yield from (self.negate(each, depth + 1) for each in value)
        elif keyword == "anyOf":
            yield {"allOf": [self.negate(each, depth + 1) for each in value]}
        elif keyword == "$ref":
            yield self.negate(self._document.target_of(schema), depth + 1)
        elif keyword == "not":
            yield self.negate(self.negate(value, depth + 1), depth + 1)
        elif not (keyword == "additionalProperties" and value is True):
            raise NoNegationError

    def _other_values(self, values: list[Any]) -> Iterator[Json]:
        self._effort.spend(STEP_EFFORT * len(values))
        if any(isinstance(value, dict | list) for value in values):
            raise NoNegationError
        by_type: dict[str, set[Any]] = defaultdict(set)
        for kind, value in map(as_value, values):
            by_type[kind].add(value)
        yield {"type": [name for name in TYPES if name not in by_type]}
        if "boolean" in by_type:
            yield {"enum": list({True, False} - by_type["boolean"])}
        if "number" in by_type:
            for low, high in itertools.pairwise([None, *sorted(by_type["number"]), None]):
                bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
                yield {"type": "number"} | {k: v for k, v in bounds.items() if v is not None}
        if "string" in by_type:
            yield {"type": "string", "pattern": self._other_strings(by_type["string"])}

    def _other_strings(self, texts: set[str]) -> str:
        """Any other string ends at a prefix of the texts, or goes on from one as none does."""
        self._effort.spend(sum(len(text) * (2 * len(text) + STEP_EFFORT) for text in texts))
        following: dict[str, set[str]] = defaultdict(set)
        for text in sorted(texts):
            for length in range(len(text) + 1):
                following[text[:length]].update(text[length : length + 1])
        options = []
        for prefix, characters in following.items():
            other = f"[^{escaped(''.join(sorted(characters)))}]" if characters else r"[\s\S]"
            options.append(escaped(prefix) + (other if prefix in texts else f"(?:{other}|$)"))
        return f"^(?:{'|'.join(options)})"


def _lists_only_integers(keywords: Json) -> bool:
    values = [keywords["const"]] if "const" in keywords else keywords.get("enum")
    return values is not None and not any(isinstance(value, float) for value in values)
