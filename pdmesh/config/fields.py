"""What a setting's declaration tells its user: its description, choices and default."""

import typing
from typing import Literal

from pydantic.fields import FieldInfo

from pdmesh.config.value_aliases import ValueAliases


def description(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def choices(field: FieldInfo) -> tuple[str, ...]:
    if field.annotation in (bool, bool | None):
        return "true", "false"
    if typing.get_origin(field.annotation) is Literal:
        return typing.get_args(field.annotation)
    return ()


def choice_aliases(field: FieldInfo) -> list[str]:
    """Returns the other servers' names for the choices."""
    tables = [item.choices for item in field.metadata if isinstance(item, ValueAliases)]
    return [alias for table in tables for alias in table if alias not in choices(field)]


def shown_default(field: FieldInfo) -> str:
    """Returns the default as a user would type it, or an empty text if there is none."""
    if field.is_required() or field.default in (None, "", []):
        return ""
    return str(field.default).lower() if isinstance(field.default, bool) else str(field.default)
