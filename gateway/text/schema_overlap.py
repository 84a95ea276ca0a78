"""Proves that no value fits several schemas at once. Where it finds no proof, one may fit."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from ..request import Json
from .schema_document import STEP_EFFORT, TYPES, Effort, Schema, SchemaDocument, types_of

MAX_DEPTH = 32
SIZES = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}

Value = tuple[str, Hashable]
"""A JSON value's type, and a form of it that is equal where JSON Schema says so."""


class Overlaps:
    def __init__(self, document: SchemaDocument, effort: Effort) -> None:
        self._document = document
        self._effort = effort
        self._values: dict[int, dict[Value, object]] = {}

    def pairs(self, options: Sequence[Schema], context: Sequence[Schema]) -> list[tuple[int, int]]:
        """Returns the pairs of options that one value may fit, while it fits all the context."""
        if self._have_distinct_tags(options, context):
            return []
        return [
            (first, second)
            for first, second in itertools.combinations(range(len(options)), 2)
            if not self._is_impossible([options[first], options[second], *context])
        ]

    def parts(self, schemas: Iterable[Schema]) -> list[Json]:
        """Returns the keywords of the schemas, and of those that `$ref` and `allOf` add."""
        found: dict[int, Json] = {}
        pending = list(schemas)[::-1]
        while pending:
            self._effort.spend()
            schema = pending.pop()
            if schema is False:
                return [{"type": []}]
            if schema is not True and id(schema) not in found:
                keywords = found[id(schema)] = self._document.keywords(schema)
                pending += keywords.get("allOf", ())
                if "$ref" in keywords:
                    pending.append(self._document.target_of(schema))
        return list(found.values())

    def listed_values(self, parts: Sequence[Json]) -> dict[Value, object] | None:
        """Returns the values that `const` and `enum` leave, or None if no part has either."""
        common = None
        for part in parts:
            if "const" in part or "enum" in part:
                own = self._own_values(part)
                self._effort.spend(len(own) + len(common or ()))
                common = own if common is None else {k: v for k, v in common.items() if k in own}
        return common

    def _own_values(self, part: Json) -> dict[Value, object]:
        if id(part) not in self._values:
            values = {as_value(each): each for each in part.get("enum", [part.get("const")])}
            if "const" in part:
                constant = as_value(part["const"])
                values = {constant: part["const"]} if constant in values else {}
            self._values[id(part)] = values
        return self._values[id(part)]

    def _have_distinct_tags(self, options: Sequence[Schema], context: Sequence[Schema]) -> bool:
        """Most long lists of options are constants, or objects with a constant property."""
        each_parts = [self.parts([option]) for option in options]
        if self._are_distinct(each_parts):
            return True
        shared = self.parts(context)
        if any(self.types([*parts, *shared]) - {"object"} for parts in each_parts):
            return False
        keys = set.intersection(*(self.required([*parts, *shared]) for parts in each_parts))
        return any(
            self._are_distinct(self.parts(self._property(parts, key)) for parts in each_parts)
            for key in sorted(keys)
        )

    def _are_distinct(self, each_parts: Iterable[list[Json]]) -> bool:
        seen: set[Value] = set()
        for parts in each_parts:
            values = self.listed_values(parts)
            if values is None or not seen.isdisjoint(values):
                return False
            seen.update(values)
        return True

    def _is_impossible(
        self, schemas: list[Schema], depth: int = 0, chosen: frozenset[int] = frozenset()
    ) -> bool:
        """`chosen` has the `id` of each list of options of which `schemas` already has one."""
        if depth > MAX_DEPTH:
            return False
        parts = self.parts(schemas)
        if all(self._rules_out(kind, parts, depth) for kind in self.types(parts)):
            return True
        lists = (part[key] for part in parts for key in ("anyOf", "oneOf") if key in part)
        options = next((each for each in lists if id(each) not in chosen), None)
        return options is not None and all(
            self._is_impossible([option, *schemas], depth + 1, chosen | {id(options)})
            for option in options
        )

    def types(self, parts: list[Json]) -> frozenset[str]:
        self._effort.spend(STEP_EFFORT // 2 * len(parts))
        types = frozenset(TYPES).intersection(*map(types_of, parts))
        values = self.listed_values(parts)
        return types if values is None else types & {kind for kind, _ in values}

    def _rules_out(self, kind: str, parts: list[Json], depth: int) -> bool:
        if kind == "object":
            return any(
                self._is_impossible(list(self._property(parts, key)), depth + 1)
                for key in sorted(self.required(parts))
            )
        if kind in SIZES:
            fewest, most = SIZES[kind]
            lowest = max((part.get(fewest, 0) for part in parts), default=0)
            return any(part.get(most, math.inf) < lowest for part in parts)
        return kind == "number" and _has_no_number(parts)

    def required(self, parts: list[Json]) -> set[str]:
        lists = [part.get("required", ()) for part in parts]
        self._effort.spend(sum(map(len, lists)))
        return set().union(*lists)

    def _property(self, parts: list[Json], key: str) -> Iterator[Schema]:
        self._effort.spend(STEP_EFFORT + len(parts))
        for part in parts:
            if isinstance(constant := part.get("const"), dict) and key not in constant:
                yield False
            elif key in part.get("properties", ()):
                yield part["properties"][key]
            elif not part.get("patternProperties"):
                yield part.get("additionalProperties", True)


def as_value(value: object) -> Value:
    if isinstance(value, dict):
        return "object", frozenset((key, as_value(each)) for key, each in value.items())
    if isinstance(value, list):
        return "array", tuple(map(as_value, value))
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean", value
    return "string" if isinstance(value, str) else "number", value


def _has_no_number(parts: list[Json]) -> bool:
    """A bound is a number and a nudge, which moves an exclusive bound inwards."""
    lows = [(-math.inf, 0)]
    highs = [(math.inf, 0)]
    for part in parts:
        for bounds, keyword, nudge in (
            (lows, "minimum", 0),
            (lows, "exclusiveMinimum", 1),
            (highs, "maximum", 0),
            (highs, "exclusiveMaximum", -1),
        ):
            if type(part.get(keyword)) in (int, float):
                bounds.append((part[keyword], nudge))
    return max(lows) > min(highs)
