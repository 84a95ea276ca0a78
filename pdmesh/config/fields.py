"""What a setting's declaration tells its user: its description, choices and default."""

import typing
from typing import Literal

from pydantic.fields import FieldInfo


def description(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def choices(field: FieldInfo) -> tuple[str, ...]:
    if field.annotation is bool:
        return "true", "false"
    if typing.get_origin(field.annotation) is Literal:
        return typing.get_args(field.annotation)
    return ()


def shown_default(field: FieldInfo) -> str:
    """Returns the default as a user would type it, or an empty text if there is none."""
    if field.is_required() or field.default in (None, "", []):
        return ""
    return str(field.default).lower() if isinstance(field.default, bool) else str(field.default)
