"""Rewrites the keywords for numbers, strings and arrays."""

import itertools
import json
import math
from collections.abc import Callable

from ..request import Json
from .patterns import translate_search
from .schema_document import Schema, type_names
from .schema_draft import (
    IN_PLACE,
    Draft,
    Rewrites,
    UnenforceableError,
    ignore,
    unevaluated,
)

FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri"}
FORMATS |= {"uuid"}
HEX = "[0-9a-fA-F]"
UUID = f"^{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}$"
UUID_OF_VERSION = f"^{HEX}{{8}}-{HEX}{{4}}-%d{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}$"
FORMAT_PATTERNS = {
    "json-pointer": "^(?:/(?:[^~/]|~[01])*)*$",
    **{f"uuid{version}": UUID_OF_VERSION % version for version in range(1, 9)},
}
OTHER_STANDARD_FORMATS = {"idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference"}
OTHER_STANDARD_FORMATS |= {"uri-template", "relative-json-pointer", "regex"}
"""JSON Schema defines these too. Any format that it doesn't define is only an annotation."""
MAX_UNIQUE_VALUES = 4
"""A list of distinct values is enforced by listing every order of them. Four make 65 lists."""
MAX_UINT32 = 2**32 - 1
MAX_INWARD_BOUND = 10**18
MAX_OUTWARD_BOUND = 2.0**63


# Numbers and strings.


def _bound(keyword: str, outwards: int) -> Callable[[Draft, float], None]:
    def rewrite(draft: Draft, value: float) -> None:
        # llguidance takes an integer's maximum to be at most the largest of 64 bits.
        is_capped = outwards > 0 and "number" not in type_names(draft.keywords)
        highest = math.inf if is_capped else MAX_OUTWARD_BOUND - 512
        opposite = {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"} - {keyword}
        lowest = -MAX_OUTWARD_BOUND if opposite & draft.keywords.keys() else -MAX_INWARD_BOUND
        if not lowest < value * outwards < highest:
            raise UnenforceableError("it is too far from zero")
        draft.keywords[keyword] = value

    return rewrite


def _multiple_of(draft: Draft, value: float) -> None:
    """llguidance finds the decimal digits in floating point, and keeps them in 32 bits."""
    digits = abs(value)
    while digits % 1 and digits <= MAX_UINT32:
        digits *= 10
    if not 0 < digits <= MAX_UINT32:
        raise UnenforceableError("it is zero, or has too many digits as a floating-point number")
    draft.keywords["multipleOf"] = value


def _most(keyword: str) -> Callable[[Draft, int], None]:
    def rewrite(draft: Draft, count: int) -> None:
        if count < MAX_UINT32 // 2:  # No answer could pass a larger limit.
            draft.keywords[keyword] = count

    return rewrite


def is_annotation(format_name: object) -> bool:
    known = (FORMATS, FORMAT_PATTERNS, OTHER_STANDARD_FORMATS)
    return not any(str(format_name) in names for names in known)


def _format(draft: Draft, name: str) -> None:
    if name in FORMATS:
        draft.keywords["format"] = name
    elif name in FORMAT_PATTERNS:
        draft.extras.append({"pattern": FORMAT_PATTERNS[name]})
    elif name in OTHER_STANDARD_FORMATS:
        raise UnenforceableError(f"{name} is not among {', '.join(sorted(FORMATS))}")


def _pattern(draft: Draft, pattern: str) -> None:
    translation = translate_search(pattern)
    draft.keywords["pattern"] = translation.patterns[-1]
    draft.extras += ({"pattern": each} for each in translation.patterns[:-1])
    if translation.obstacle:
        raise UnenforceableError(f"it has {translation.obstacle}")


# Arrays.


def _unique_items(draft: Draft, is_unique: bool) -> None:
    keywords = draft.keywords
    if not is_unique or keywords.get("maxItems", math.inf) <= 1:
        return
    overlaps = draft.reasoner.overlaps
    items = keywords.get("items")
    is_plain = isinstance(items, dict) and "prefixItems" not in keywords
    values = overlaps.listed_values(overlaps.parts([keywords["items"]])) if is_plain else None
    if values is None:
        raise UnenforceableError
    keywords["maxItems"] = min(len(values), keywords.get("maxItems", math.inf))
    if len(values) > MAX_UNIQUE_VALUES:
        raise UnenforceableError(f"its items have over {MAX_UNIQUE_VALUES} possible values")
    lengths = range(keywords.get("minItems", 0), keywords["maxItems"] + 1)
    lists = [each for n in lengths for each in itertools.permutations(values.values(), n)]
    draft.reasoner.effort.spend(len(lists) * len(json.dumps(list(values.values()))))
    options: list[Json] = [{"enum": list(map(list, lists))}]
    if others := [name for name in type_names(keywords) if name != "array"]:
        options.append({"type": others})
    draft.extras.append({"anyOf": options})


def _contains(draft: Draft, schema: Schema) -> None:
    keywords = draft.keywords
    fewest = keywords.pop("minContains", 1)
    keywords["minItems"] = max(fewest, keywords.get("minItems", 0))
    if fewest or "maxContains" in keywords:
        raise UnenforceableError


def _unevaluated_items(draft: Draft, schema: Schema) -> None:
    keywords = draft.keywords
    rest = "additionalItems" if isinstance(keywords.get("items"), list) else "items"
    unevaluated(draft, schema, rest, IN_PLACE | {"contains"})


REWRITES: Rewrites = {
    "minimum": _bound("minimum", -1),
    "exclusiveMinimum": _bound("exclusiveMinimum", -1),
    "maximum": _bound("maximum", 1),
    "exclusiveMaximum": _bound("exclusiveMaximum", 1),
    "multipleOf": _multiple_of,
    "maxLength": _most("maxLength"),
    "format": _format,
    "pattern": _pattern,
    "maxItems": _most("maxItems"),
    "unevaluatedItems": _unevaluated_items,
    "contains": _contains,
    "minContains": ignore,
    "maxContains": ignore,
    "uniqueItems": _unique_items,
}
