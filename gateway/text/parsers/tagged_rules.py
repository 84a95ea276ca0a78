"""Holds a call whose arguments are in tags to its tool's schema.

A grammar can hold a bare string to a list of values, but not to a pattern, a format or a length.
A parameter that needs more than a list is written as JSON, with any string in quotes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pdmesh.errors import invalid

from ...limits import MAX_QUOTED_CHARACTERS
from ...request import Json, Tool
from ..lark import LarkWriter
from ..schema_document import FORMS
from ..schema_values import is_annotation
from .value_types import ParameterTypes, ToolSchema, ValueType

BARE_KEYWORDS = {"type", "enum", "const"}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
MAX_BARE_OPTIONS = 4
QUOTED_TYPES = ValueType.ANY & ~ValueType.STRING
"""The parser takes such a parameter for JSON, whatever that turns out to hold."""


@dataclass(frozen=True)
class Parameter:
    key: str
    is_required: bool
    json_rule: str | None = None
    """The rule of a value that is written as JSON. Any other value is a bare string."""
    choices: tuple[str, ...] | None = None
    """The texts that a bare string may have, or None if it may have any."""
    is_nullable: bool = False


def parameters_rule(
    tool: Tool, is_enforced: bool, writer: LarkWriter, tags: Callable[[Parameter], str], free: str
) -> str:
    """`tags` gives the rule of one parameter, and `free` is the rule of any parameter."""
    if not is_enforced:
        return f"({free})*"
    schema = ToolSchema(tool.parameters or {"additionalProperties": False})
    unknown = _keywords(schema.top) - OBJECT_KEYWORDS
    unlisted = schema.top.get("additionalProperties", True)
    if not schema.properties and isinstance(unlisted, dict) and _keywords(unlisted):
        unknown.add("additionalProperties")
    if tool.is_strict and unknown:
        reason = (
            f"{min(unknown)} can't be enforced on the parameters of "
            f"{tool.name} in this model's format for calls; remove it, or turn strict off"
        )
        raise invalid("tools", reason)
    rules = [
        tags(parameter) if parameter.is_required else f"({tags(parameter)})?"
        for parameter in _parameters(schema, tool.is_strict, writer)
    ]
    if not rules and (unlisted is not False or "patternProperties" in unknown):
        return f"({free})*"
    return " ".join(rules)


def enforced_types(schema: ToolSchema) -> ParameterTypes:
    """Returns how to read each parameter of a call that followed `parameters_rule`."""
    return {
        key: QUOTED_TYPES if _bare_options(schema, each) is None else schema.types_of(each)
        for key, each in schema.properties.items()
    }


def _keywords(schema: Json) -> set[str]:
    """Returns the keywords that can rule a value out."""
    keywords = {keyword for keyword in schema if keyword in FORMS}
    return keywords - {"format"} if is_annotation(schema.get("format")) else keywords


def _parameters(schema: ToolSchema, is_strict: bool, writer: LarkWriter) -> Iterator[Parameter]:
    listed = schema.top.get("required")
    required = dict.fromkeys(map(str, listed) if isinstance(listed, list) else [])
    json_rules = writer.json_rules(schema.root, is_strict)
    for key in schema.properties | required:
        each = schema.properties.get(key, {})
        if not isinstance(each, dict | bool):
            raise writer.error(f"the parameter {key[:MAX_QUOTED_CHARACTERS]} must have a schema")
        if each is False and key not in required:
            continue
        options = _bare_options(schema, each)
        if options is None:
            yield Parameter(key, key in required, writer.rule(json_rules.rule(each)))
        else:
            is_nullable = ValueType.NULL in schema.types_of(each)
            yield Parameter(key, key in required, None, _choices(options), is_nullable)


def _bare_options(schema: ToolSchema, parameter: object) -> list[Json] | None:
    """Returns the parameter's alternatives if it is a plain string, or one that may be null."""
    if schema.types_of(parameter) & ~ValueType.NULL != ValueType.STRING:
        return None
    top = schema.resolved(parameter)
    options = [top]
    listed = top.get("anyOf")
    if _keywords(top) == {"anyOf"} and isinstance(listed, list):
        if len(listed) > MAX_BARE_OPTIONS:
            return None
        options = list(map(schema.resolved, listed))
    return options if all(_keywords(option) <= BARE_KEYWORDS for option in options) else None


def _choices(options: list[Json]) -> tuple[str, ...] | None:
    choices: list[object] = []
    for option in options:
        if "const" in option:
            choices.append(option["const"])
        elif isinstance(option.get("enum"), list):
            choices += option["enum"]
        elif option.get("type") != "null":
            return None
    return tuple(choice for choice in choices if isinstance(choice, str))
