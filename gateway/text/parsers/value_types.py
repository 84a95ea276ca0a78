"""Finds in a tool's schema which JSON types each parameter may have.

Some formats write a string without its quotes, so only the schema says what `3` or `null` is.
"""

import enum
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import or_
from urllib.parse import unquote

from ...request import Json

MAX_DEPTH = 32


class ValueType(enum.Flag):
    STRING = enum.auto()
    NULL = enum.auto()
    BOOLEAN = enum.auto()
    NUMBER = enum.auto()
    ARRAY = enum.auto()
    OBJECT = enum.auto()
    ANY = STRING | NULL | BOOLEAN | NUMBER | ARRAY | OBJECT


ParameterTypes = Mapping[str, ValueType]
"""A parameter that is missing may have any type."""

BY_NAME = {
    "string": ValueType.STRING,
    "null": ValueType.NULL,
    "boolean": ValueType.BOOLEAN,
    "integer": ValueType.NUMBER,
    "number": ValueType.NUMBER,
    "array": ValueType.ARRAY,
    "object": ValueType.OBJECT,
}
BY_CLASS = {
    str: ValueType.STRING,
    type(None): ValueType.NULL,
    bool: ValueType.BOOLEAN,
    int: ValueType.NUMBER,
    float: ValueType.NUMBER,
    list: ValueType.ARRAY,
    dict: ValueType.OBJECT,
}


def type_of(value: object) -> ValueType:
    return BY_CLASS[type(value)]


class ToolSchema:
    """The schema of a tool's arguments. A client's may be malformed in any way."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self.top = self.resolved(root)
        """The schema of the arguments' object, which `root` may only refer to."""
        properties = self.top.get("properties")
        self.properties: Json = properties if isinstance(properties, dict) else {}
        self._types_by_id: dict[int, ValueType] = {}

    def resolved(self, schema: object) -> Json:
        """Follows a schema's `$ref`, and keeps the keywords beside it."""
        result = schema if isinstance(schema, dict) else {}
        for _ in range(MAX_DEPTH):
            target = self.target_of(result)
            if target is None:
                break
            result = target | {key: value for key, value in result.items() if key != "$ref"}
        return result

    def target_of(self, schema: Json) -> Json | None:
        """Returns the part of this schema that a `$ref` names."""
        reference = schema.get("$ref")
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target: object = self.root
        for step in unquote(reference).split("/", MAX_DEPTH)[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target if isinstance(target, dict) else None

    def parameter_types(self) -> ParameterTypes:
        return {key: self.types_of(schema) for key, schema in self.properties.items()}

    def types_of(self, schema: object, depth: int = 0) -> ValueType:
        """Each part of the schema is looked at once, however many others refer to it."""
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return ValueType.ANY
        if id(schema) not in self._types_by_id:
            self._types_by_id[id(schema)] = ValueType.ANY  # This ends a cycle of references.
            self._types_by_id[id(schema)] = self._find_types(schema, depth + 1)
        return self._types_by_id[id(schema)]

    def _find_types(self, schema: Json, depth: int) -> ValueType:
        types = self.types_of(self.target_of(schema), depth)
        names = schema.get("type")
        if isinstance(names, str | list):
            listed = [names] if isinstance(names, str) else names
            types &= _union(BY_NAME.get(str(name), ValueType.ANY) for name in listed)
        if "const" in schema:
            types &= type_of(schema["const"])
        if values := _list(schema, "enum"):
            types &= _union(BY_CLASS[kind] for kind in set(map(type, values)))
        for keyword in ("anyOf", "oneOf"):
            if options := _list(schema, keyword):
                types &= _union(self.types_of(option, depth) for option in options)
        for part in _list(schema, "allOf"):
            types &= self.types_of(part, depth)
        if schema.get("nullable") is True:
            types |= ValueType.NULL
        return types


def _list(schema: Json, keyword: str) -> list[object]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _union(types: Iterable[ValueType]) -> ValueType:
    return reduce(or_, set(types), ValueType(0))
