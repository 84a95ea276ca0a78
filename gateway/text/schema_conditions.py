"""Rewrites the keywords with which one subschema depends on another, such as `oneOf` and `if`."""

from ..request import Json
from .schema_document import Schema
from .schema_draft import Draft, Reasoner, Rewrites, UnenforceableError, ignore
from .schema_negation import NoNegationError


def _discriminator(draft: Draft, value: object) -> None:
    """OpenAPI requires the property that tells options apart, and so does pydantic's validation."""
    key = value.get("propertyName") if isinstance(value, dict) else None
    if isinstance(key, str) and "oneOf" in draft.keywords:
        options = draft.keywords["oneOf"]
        draft.keywords["oneOf"] = [_tagged(draft.reasoner, option, key) for option in options]


def _tagged(reasoner: Reasoner, option: Schema, key: str) -> Schema:
    """llguidance can't put `required` beside a `$ref` that recurs, so the target is copied."""
    document = reasoner.document
    if isinstance(option, dict) and document.keywords(option).keys() == {"$ref"}:
        target = document.target_of(option)
    else:
        target = option
    keywords = document.keywords(target) if isinstance(target, dict) else {}
    required = keywords.get("required", [])
    reasoner.effort.spend(len(required))
    if isinstance(target, bool) or key in required or key not in keywords.get("properties", ()):
        return option
    if (id(target), key) not in reasoner.tagged:
        reasoner.effort.spend(len(target))
        variant = document.variant(target, {"required": [*required, key]})
        reasoner.tagged[id(target), key] = document.reference_to(variant)
    return reasoner.tagged[id(target), key]


def _one_of(draft: Draft, options: list[Schema]) -> None:
    """Where two options overlap, each is made to exclude the other."""
    reasoner = draft.reasoner
    draft.keywords["oneOf"] = options  # It is written as `anyOf`.
    if len(options) < 2 or not (pairs := reasoner.overlaps.pairs(options, draft.context)):
        return
    exact: list[list[Schema]] = [[option] for option in options]
    try:
        for pair in pairs:
            for own, other in (pair, pair[::-1]):
                exact[own].append(reasoner.negate(options[other]))
        draft.add_branches([{"allOf": each} for each in exact])
    except (NoNegationError, UnenforceableError):
        first, second = pairs[0]
        reason = f"one value may fit both its options {first} and {second}, which anyOf would allow"
        raise UnenforceableError(reason) from None
    del draft.keywords["oneOf"]


def _not(draft: Draft, schema: Schema) -> None:
    draft.add_branches([draft.reasoner.negate(schema)])


def _if(draft: Draft, condition: Schema) -> None:
    then = draft.keywords.pop("then", True)
    otherwise = draft.keywords.pop("else", True)
    met = {"allOf": [condition, then]}
    if then is True:
        if otherwise is not True:
            draft.add_branches([met, otherwise])
        return
    try:
        unmet = draft.reasoner.negate(condition)
    except NoNegationError:
        if otherwise is not True:
            draft.add_branches([met, otherwise])
        raise
    draft.add_branches([met, {"allOf": [unmet, otherwise]}])


def _give_up(draft: Draft, value: object) -> None:
    raise UnenforceableError


def _dependencies(draft: Draft, dependencies: Json) -> None:
    for key, needed in dependencies.items():
        if isinstance(needed, list) and all(isinstance(name, str) for name in needed):
            needed = {"required": needed}
        if not isinstance(needed, dict | bool):
            raise UnenforceableError("its values must be schemas, or lists of strings")
        draft.add_branches([{"properties": {key: False}}, needed])


REWRITES: Rewrites = {
    "discriminator": _discriminator,
    "oneOf": _one_of,
    "not": _not,
    "if": _if,
    "then": ignore,
    "else": ignore,
    "$dynamicRef": _give_up,
    "$recursiveRef": _give_up,
    "dependencies": _dependencies,
    "dependentRequired": _dependencies,
    "dependentSchemas": _dependencies,
}
