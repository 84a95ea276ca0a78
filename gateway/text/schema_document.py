"""A client's JSON Schema: the keywords of each part, what a `$ref` names, and where a part is."""

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote, urljoin

from pdmesh.errors import RequestError, invalid

from ..jobs import report_size
from ..limits import MAX_QUOTED_CHARACTERS
from ..request import Json

Schema = Json | bool

TYPES = ("null", "boolean", "number", "string", "array", "object")
MAX_URI_CHARACTERS = 512
MAX_EFFORT = 1 << 20
STEP_EFFORT = 16


@dataclass(frozen=True)
class Form:
    """What a keyword's value must be."""

    classes: tuple[type, ...]
    words: str


ANY = Form((str, int, float, bool, list, dict, type(None)), "")
SCHEMA = Form((dict, bool), "a schema")
LIST = Form((list,), "a list")
MAP = Form((dict,), "an object")
TEXT = Form((str,), "a string")
NUMBER = Form((int, float), "a number")
BOUND = Form((int, float, bool), "a number")
COUNT = Form((int, float), "a whole number that is not negative")
NAMES = Form((list,), "a list of strings")
TYPE_NAMES = Form((str, list), f"one or more of integer, {', '.join(TYPES)}")

KEYWORDS: dict[str | None, dict[str, Form]] = {
    None: {"type": TYPE_NAMES, "const": ANY, "enum": LIST, "discriminator": ANY}
    | dict.fromkeys(["$ref", "$dynamicRef", "$recursiveRef"], TEXT)
    | dict.fromkeys(["allOf", "anyOf", "oneOf"], LIST)
    | dict.fromkeys(["not", "if", "then", "else"], SCHEMA),
    "number": dict.fromkeys(["minimum", "maximum", "multipleOf"], NUMBER)
    | dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], BOUND),
    "string": {"minLength": COUNT, "maxLength": COUNT, "pattern": TEXT, "format": TEXT},
    "array": {"items": Form((dict, bool, list), "a schema"), "prefixItems": LIST}
    | {"uniqueItems": Form((bool,), "true or false")}
    | dict.fromkeys(["additionalItems", "unevaluatedItems", "contains"], SCHEMA)
    | dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], COUNT),
    "object": {"required": NAMES, "minProperties": COUNT, "maxProperties": COUNT}
    | dict.fromkeys(["properties", "patternProperties"], MAP)
    | dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], MAP)
    | dict.fromkeys(["additionalProperties", "unevaluatedProperties", "propertyNames"], SCHEMA),
}
"""The keywords that can rule a value out, by the only type of value that they apply to."""
FORMS = {name: (kind, form) for kind, forms in KEYWORDS.items() for name, form in forms.items()}

_SINCE_2020 = {"$dynamicRef"}
_SINCE_2019 = {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
_SINCE_2019 |= _SINCE_2020 | {"$recursiveRef", "minContains", "maxContains"}
_SINCE_7 = _SINCE_2019 | {"if", "then", "else"}
LATER_KEYWORDS = {
    "draft-04": _SINCE_7 | {"contains", "propertyNames"},
    "draft-06": _SINCE_7,
    "draft-07": _SINCE_2019,
    "2019-09": _SINCE_2020,
}
"""These mean nothing in a schema whose `$schema` names that draft."""


class TooCostlyError(Exception):
    """The request's `Effort` is spent."""


class Effort:
    """Bounds the work on a request's schemas that can grow faster than they do.

    Its unit is a character that is written, or as much time.
    """

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, amount: int = STEP_EFFORT) -> None:
        self._spent += amount
        if self._spent > MAX_EFFORT:
            raise TooCostlyError
        report_size(self._spent // 4)


class SchemaDocument:
    def __init__(self, root: Json, text: str, field: str, owner: str) -> None:
        """`text` is the root as JSON. An error names `field`, and says `owner` after a place."""
        self.root = root
        self._field = field
        self._owner = owner
        draft = str(root.get("$schema"))
        self._ignored = next((v for name, v in LATER_KEYWORDS.items() if name in draft), set())
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._keywords: dict[int, tuple[Json, Json]] = {}
        """Each part and its keywords, by its `id`. Holding the part keeps that unique."""
        self._originals: dict[int, tuple[Json, Json]] = {}
        self._own_references: dict[int, tuple[Json, Json]] = {}
        self._bases: dict[int, str] = {}
        self._by_uri: dict[str, object] = {"#": root}
        if f'"{self._id_keyword}"' in text or '"$anchor"' in text:
            self._index(root, "")

    def keywords(self, schema: Json) -> Json:
        """Returns the keywords that can rule a value out. Raises RequestError for a bad one."""
        if id(schema) not in self._keywords:
            self._keywords[id(schema)] = schema, dict(self._checked(schema))
        return self._keywords[id(schema)][1]

    def target_of(self, schema: Json) -> Schema:
        if id(schema) in self._own_references:
            return self._own_references[id(schema)][1]
        address, _, fragment = schema["$ref"].partition("#")
        base = _joined(self._bases.get(id(self._original(schema)), ""), address)
        uri = f"{base}#{fragment}"
        if uri not in self._by_uri and fragment.startswith("/"):
            self._by_uri[uri] = _follow(self._by_uri.get(f"{base}#"), fragment)
        target = self._by_uri.get(uri)
        if not isinstance(target, dict | bool):
            raise self.error(schema, "$ref", "names no part of this schema")
        return target

    def reference_to(self, target: Schema) -> Schema:
        if isinstance(target, bool):
            return target
        reference = {"$ref": ""}
        self._own_references[id(reference)] = reference, target
        return reference

    def variant(self, schema: Json, changes: Json) -> Json:
        """Returns a changed copy, which counts as being where the schema is."""
        copy = schema | changes
        self._originals[id(copy)] = copy, self._original(schema)
        return copy

    def error(self, schema: Json, keyword: str, complaint: str) -> RequestError:
        place = _pointer_to(self._original(schema), self.root) or ""
        if len(place) > 2 * MAX_QUOTED_CHARACTERS:
            place = f"{place[:MAX_QUOTED_CHARACTERS]}...{place[-MAX_QUOTED_CHARACTERS:]}"
        return invalid(self._field, f"{keyword} at #{place}{self._owner} {complaint}")

    def _original(self, schema: Json) -> Json:
        return self._originals.get(id(schema), (schema, schema))[1]

    def _checked(self, schema: Json) -> Iterator[tuple[str, object]]:
        types = types_of(schema) if len(schema) > 1 else TYPES
        for keyword, value in schema.items():
            if keyword not in FORMS or keyword in self._ignored:
                continue
            kind, form = FORMS[keyword]
            if kind and kind not in types:
                continue
            if not _has_form(value, form):
                raise self.error(schema, keyword, f"must be {form.words}")
            if not set(map(type, _listed_schemas(keyword, value))).issubset(SCHEMA.classes):
                raise self.error(schema, keyword, "must hold only schemas")
            if form is TYPE_NAMES and isinstance(value, list):
                value = list(dict.fromkeys(value))
            yield keyword, int(value) if form is COUNT else value

    def _index(self, value: object, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(own_id := value.get(self._id_keyword), str):
                address, _, fragment = own_id.partition("#")
                base = _joined(base, address)
                self._by_uri.setdefault(f"{base}#{'' if address else fragment}", value)
            if isinstance(anchor := value.get("$anchor"), str):
                self._by_uri[f"{base}#{anchor}"] = value
            self._bases[id(value)] = base
        for _, child in _children(value):
            self._index(child, base)


def type_names(schema: Json) -> list[str]:
    names = schema.get("type", TYPES)
    return [str(name) for name in names] if isinstance(names, list | tuple) else [str(names)]


def types_of(schema: Json) -> frozenset[str]:
    """Returns the types that the schema's own `type` allows. An integer is a number."""
    if "type" not in schema:
        return frozenset(TYPES)
    return frozenset("number" if name == "integer" else name for name in type_names(schema))


def _has_form(value: object, form: Form) -> bool:
    if type(value) not in form.classes:
        return False
    if form is COUNT and isinstance(value, int | float):
        return value >= 0 and value % 1 == 0
    if form is NAMES and isinstance(value, list):
        return all(isinstance(name, str) for name in value)
    return form is not TYPE_NAMES or types_of({"type": value}).issubset(TYPES)


def _listed_schemas(keyword: str, value: object) -> list[object]:
    if isinstance(value, list) and keyword in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
        return value
    if isinstance(value, dict) and keyword in ("properties", "patternProperties"):
        return list(value.values())
    return []


def _joined(base: str, address: str) -> str:
    if not address:
        return base
    try:
        return urljoin(base, address[:MAX_URI_CHARACTERS])[:MAX_URI_CHARACTERS]
    except ValueError:
        return address[:MAX_URI_CHARACTERS]


def _follow(value: object, pointer: str) -> object:
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(value, list) and step.isdecimal() and len(step) < 10:
            value = value[int(step)] if int(step) < len(value) else None
        elif isinstance(value, dict):
            value = value.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return value


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (pair for pair in pairs if isinstance(pair[1], dict | list))


def _pointer_to(wanted: Json, value: object) -> str | None:
    if value is wanted:
        return ""
    for key, child in _children(value):
        if (rest := _pointer_to(wanted, child)) is not None:
            return f"/{str(key).replace('~', '~0').replace('/', '~1')}{rest}"
    return None
