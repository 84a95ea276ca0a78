"""Rewrites the keywords about an object's keys."""

import itertools
import re
from collections.abc import Callable

from ..request import Json
from .patterns import ANY_CHARACTER, escaped, translate_search
from .schema_document import Schema, type_names
from .schema_draft import IN_PLACE, Draft, Rewrites, UnenforceableError, unevaluated
from .schema_values import FORMAT_PATTERNS, UUID, is_annotation

MAX_LISTED_KEYS = 256
"""A pattern for more keys is far cheaper than as many properties, though it lets a key repeat."""


def _unevaluated_properties(draft: Draft, schema: Schema) -> None:
    unevaluated(draft, schema, "additionalProperties", IN_PLACE)


def _pattern_properties(draft: Draft, by_pattern: Json) -> None:
    """llguidance needs patterns of which no key matches two."""
    keywords = draft.keywords
    translations = list(map(translate_search, by_pattern))
    patterns = [translation.patterns[-1] for translation in translations]
    is_exact = all(len(each.patterns) == 1 and not each.obstacle for each in translations)
    if is_exact and not _surely_overlap(patterns):
        keywords["patternProperties"] = dict(zip(patterns, by_pattern.values(), strict=True))
        return
    values = list(by_pattern.values())
    rest = keywords.get("additionalProperties", True)
    if rest is False and not keywords.get("properties"):
        any_pattern = "|".join(f"(?:{pattern})" for pattern in patterns)
        keywords["patternProperties"] = {any_pattern: {"anyOf": values}}
    else:
        keywords["additionalProperties"] = {"anyOf": [*values, rest]}
    reason = "one key may match two of its patterns" if is_exact else "a pattern is too complex"
    raise UnenforceableError(reason)


def _surely_overlap(patterns: list[str]) -> bool:
    """Whether one can match a key's start and another its end, or one includes another."""
    open_ended = {index for index, each in enumerate(patterns) if "$" not in each}
    floating = {index for index, each in enumerate(patterns) if not re.search(r"(?<!\[)\^", each)}
    if open_ended and floating and len(open_ended | floating) > 1:
        return True
    if len(patterns) > 1 and any(re.fullmatch(r"\^\.[*+]\$?", each) for each in patterns):
        return True
    return any(
        first == second or (re.fullmatch(r"\^[\w-]+", second) and second.startswith(first))
        for first, second in itertools.pairwise(sorted(patterns))
    )


def _property_names(draft: Draft, schema: Schema) -> None:
    keywords = draft.keywords
    overlaps = draft.reasoner.overlaps
    parts = overlaps.parts([schema])
    rules = [(key, value) for part in parts for key, value in part.items() if key not in IN_PLACE]
    rules += [(key, None) for part in parts for key in part.keys() & IN_PLACE - {"$ref", "allOf"}]
    rules = [rule for rule in rules if not _allows_any_name(*rule)]
    if not rules:
        return
    if keywords.get("patternProperties"):
        raise UnenforceableError("it is beside patternProperties")
    if (values := overlaps.listed_values(parts)) is not None:
        # pydantic lists the keys of a dict[Literal[1], ...] as numbers.
        _allow_only_names(draft, [str(v) for v in values.values() if isinstance(v, str | int)])
        if any(kind != "string" for kind, _ in values):
            raise UnenforceableError("it lists keys that are not strings")
        unmet = [key for key, _ in rules if key not in ("const", "enum")]
    else:
        unmet = _allow_only_pattern(draft, rules)
    if unmet:
        raise UnenforceableError(f"of its {unmet[0]}")


def _allows_any_name(keyword: str, value: object) -> bool:
    if keyword == "format":
        return is_annotation(value)
    return keyword == "type" and "string" in type_names({"type": value})


def _allow_only_names(draft: Draft, names: list[str]) -> None:
    keywords = draft.keywords
    draft.reasoner.effort.spend(sum(len(name) + 24 for name in names))
    if len(names) > MAX_LISTED_KEYS and not keywords.get("properties"):
        _set_key_pattern(keywords, f"^(?:{'|'.join(map(escaped, names))})$")
        return
    # Every name has the same schema, which is written only once.
    rest = draft.reasoner.document.reference_to(keywords.get("additionalProperties", True))
    draft.place.has_added_keys = True
    allowed = dict.fromkeys(names)
    own = {key: each for key, each in keywords.get("properties", {}).items() if key in allowed}
    keywords["properties"] = own | {key: rest for key in allowed if key not in own}
    keywords["additionalProperties"] = False


def _allow_only_pattern(draft: Draft, rules: list[tuple[str, object]]) -> list[str]:
    """Holds keys to one pattern, and returns the keywords that this leaves out."""
    keywords = draft.keywords
    if keywords.get("properties"):
        raise UnenforceableError("it is beside properties")
    by_keyword = dict(rules)
    format_pattern = (FORMAT_PATTERNS | {"uuid": UUID}).get(str(by_keyword.get("format")))
    if "pattern" in by_keyword:
        draft.reasoner.effort.spend(4 * len(str(by_keyword["pattern"])))
        translation = translate_search(str(by_keyword["pattern"]))
        pattern = translation.patterns[-1]
        met = [] if translation.obstacle or translation.patterns[1:] else ["pattern"]
    elif format_pattern:
        pattern = format_pattern
        met = ["format"]
    else:
        lengths = f"{by_keyword.get('minLength', 0)},{by_keyword.get('maxLength', '')}"
        pattern = f"^{ANY_CHARACTER}{{{lengths}}}$"
        met = ["minLength", "maxLength"]
    _set_key_pattern(keywords, pattern)
    return [key for key, value in rules if key not in met or value != by_keyword[key]]


def _set_key_pattern(keywords: Json, pattern: str) -> None:
    keywords["patternProperties"] = {pattern: keywords.get("additionalProperties", True)}
    keywords["additionalProperties"] = False


def _property_count(keyword: str) -> Callable[[Draft, int], None]:
    def rewrite(draft: Draft, count: int) -> None:
        """Beside optional properties, llguidance can count only one of them."""
        overlaps = draft.reasoner.overlaps
        parts = [draft.keywords, *overlaps.parts(draft.context)]
        num_spare = count - len(overlaps.required(parts))
        if keyword == "minProperties" and num_spare <= 0:
            return
        is_closed = any(
            part.get("additionalProperties") is False and not part.get("patternProperties")
            for part in parts
        )
        options = [*draft.keywords.get("anyOf", ()), *draft.keywords.get("oneOf", ())] or [True]
        num_optional = max(_num_optional(draft, parts + overlaps.parts([each])) for each in options)
        if keyword == "maxProperties" and is_closed and num_spare >= num_optional:
            return
        if (num_optional or draft.place.has_added_keys) and not (is_closed and num_spare == 1):
            raise UnenforceableError("some of the properties beside it are optional")
        draft.keywords[keyword] = count

    return rewrite


def _num_optional(draft: Draft, parts: list[Json]) -> int:
    listed = [part.get("properties", ()) for part in parts]
    draft.reasoner.effort.spend(len(parts) + sum(map(len, listed)))
    return len(set().union(*listed) - draft.reasoner.overlaps.required(parts))


REWRITES: Rewrites = {
    "unevaluatedProperties": _unevaluated_properties,
    "patternProperties": _pattern_properties,
    "propertyNames": _property_names,
    "minProperties": _property_count("minProperties"),
    "maxProperties": _property_count("maxProperties"),
}
