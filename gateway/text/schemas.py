"""Turns a client's JSON Schema into rules that llguidance can enforce."""

import json
from collections.abc import Callable, Sequence

from ..request import Json
from . import schema_conditions, schema_objects, schema_values
from .schema_document import FORMS, Effort, Schema, SchemaDocument, TooCostlyError
from .schema_draft import Draft, Place, Reasoner, UnenforceableError
from .schema_negation import NoNegationError

# With free white space, a weak model can fill its answer with nothing else.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
OPTION_LISTS = ("allOf", "anyOf", "oneOf")
SCHEMA_MAPS = ("properties", "patternProperties")
SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
REWRITES = schema_conditions.REWRITES | schema_values.REWRITES | schema_objects.REWRITES
_ORDER = {keyword: index for index, keyword in enumerate(REWRITES)}
_NEEDS_WORK = frozenset([*REWRITES, *OPTION_LISTS, *SCHEMA_MAPS, *SUBSCHEMAS, "$ref"])


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class JsonRules:
    """Writes a rule for a document, or for any part of it."""

    def __init__(
        self,
        document: SchemaDocument,
        is_strict: bool,
        effort: Effort,
        check_length: Callable[[int], None],
    ) -> None:
        """`check_length` is told how long a rule has grown, and may raise."""
        self._document = document
        self._is_strict = is_strict
        self._reasoner = Reasoner(document, effort)
        self._check_length = check_length
        self._references: dict[int, str] = {}
        self._definitions: list[Json] = []
        """The parts that the rule being written refers to. Each is named by its index."""

    def rule(self, schema: Schema) -> str:
        self._references = {id(schema): "#"}
        self._definitions = []
        top = self._rewritten(schema)
        top = top if isinstance(top, dict) else {"allOf": [top]}
        text = compact(top | {"x-guidance": SPACING})
        length = len(text)
        entries = []
        # The list grows as this runs, so a chain of references needs no recursion.
        for index, definition in enumerate(self._definitions):
            self._check_length(length)
            entries.append(f'"{index}":{compact(self._rewritten(definition))}')
            length += len(entries[-1])
        if not entries:
            return f"%json {text}"
        return f'%json {text[:-1]},"$defs":{{{",".join(entries)}}}}}'

    def _rewritten(
        self, schema: Schema, context: Sequence[Schema] = (), place: Place | None = None
    ) -> Schema:
        if isinstance(schema, bool):
            return schema
        keywords = self._document.keywords(schema)
        if _NEEDS_WORK.isdisjoint(keywords):
            return keywords
        draft = Draft(self._reasoner, dict(keywords), [*context, schema], place or Place())
        for keyword in sorted(keywords.keys() & _ORDER.keys(), key=_ORDER.__getitem__):
            if keyword in draft.keywords:
                self._rewrite_keyword(draft, schema, keyword)
        result: Json = {}
        parts: list[Schema] = []
        # Properties are written in the order in which they are met, so keywords keep theirs.
        for keyword in keywords | draft.keywords:
            if keyword == "$ref":
                self._put(result, parts, self._reference(self._document.target_of(schema)))
            elif keyword in draft.keywords:
                name = "anyOf" if keyword == "oneOf" else keyword
                self._put(result, parts, {name: self._value(draft, keyword)})
        parts += (self._rewritten(extra, draft.context, draft.place) for extra in draft.extras)
        return {"allOf": [result, *parts]} if parts else result

    @staticmethod
    def _put(result: Json, parts: list[Schema], entry: Schema) -> None:
        if isinstance(entry, dict) and result.keys().isdisjoint(entry):
            result |= entry
        elif entry is not True:
            parts.append(entry)

    def _rewrite_keyword(self, draft: Draft, schema: Json, keyword: str) -> None:
        try:
            REWRITES[keyword](draft, draft.keywords.pop(keyword))
        except (UnenforceableError, NoNegationError, TooCostlyError) as error:
            if not (self._is_strict and self._may_apply(keyword, draft)):
                return
            reason = "the schemas are too complex" if type(error) is TooCostlyError else str(error)
            because = f", because {reason}" if reason else ""
            complaint = f"can't be enforced{because}; change it, or turn strict off"
            raise self._document.error(schema, keyword, complaint) from None

    def _may_apply(self, keyword: str, draft: Draft) -> bool:
        """The schemas around it may leave no value of the type that the keyword is for."""
        kind, _ = FORMS[keyword]
        overlaps = self._reasoner.overlaps
        try:
            return kind is None or kind in overlaps.types(overlaps.parts(draft.context))
        except TooCostlyError:
            return True

    def _value(self, draft: Draft, keyword: str) -> object:
        value = draft.keywords[keyword]
        if keyword == "allOf":
            return [self._rewritten(each, draft.context, draft.place) for each in value]
        if keyword in OPTION_LISTS:
            return self._options(value, draft)
        if keyword in SCHEMA_MAPS:
            return {key: self._rewritten(each) for key, each in value.items()}
        if keyword not in SUBSCHEMAS:
            return value
        if isinstance(value, list):
            return list(map(self._rewritten, value))
        return self._rewritten(value)

    def _options(self, options: list[Schema], draft: Draft) -> list[Schema]:
        """A value takes only one option, so their conditions don't multiply one another."""
        place = draft.place
        places = [Place(place.num_branches, place.has_added_keys) for _ in options]
        pairs = zip(options, places, strict=True)
        rewritten = [self._rewritten(option, draft.context, own) for option, own in pairs]
        place.num_branches = max(each.num_branches for each in [place, *places])
        return rewritten

    def _reference(self, target: Schema) -> Schema:
        if isinstance(target, bool):
            return target
        if id(target) not in self._references:
            self._references[id(target)] = f"#/$defs/{len(self._definitions)}"
            self._definitions.append(target)
        return {"$ref": self._references[id(target)]}
