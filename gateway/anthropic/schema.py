"""What the models of all the parts of a request's body share."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..limits import MAX_QUOTED_CHARACTERS

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""Validation stops at the first bad item, so a long list of them costs no more than one."""


class BodyPart(BaseModel):
    """A null stands for the field's default, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("must be an object")
        return {name: value for name, value in given.items() if value is not None}


def quoted(name: str) -> str:
    return repr(name[:MAX_QUOTED_CHARACTERS])
