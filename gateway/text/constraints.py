"""Writes the rule for what a client wants an answer's text to follow."""

from ..request import Constraint, JsonSchema
from .lark import LarkWriter


def constraint_rule(constraint: Constraint, writer: LarkWriter) -> str:
    assert isinstance(constraint, JsonSchema)
    return writer.json(constraint.schema, constraint.is_strict)
