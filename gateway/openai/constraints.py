"""The fields of a body that say what the answer must follow, under each server's names."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from pdmesh.errors import invalid
from pdmesh.openai_shapes import ResponseFormat, Unsupported

from ..limits import load_object
from ..request import (
    JSON_OBJECT,
    Choices,
    Constraint,
    Grammar,
    JsonSchema,
    Regex,
    only_constraint,
)
from .messages import StrictModel

Texts = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class StructuredOutputs(StrictModel):
    json_: object = Field(None, alias="json")
    json_object: bool | None = None
    choice: Texts | None = None
    regex: str | None = None
    grammar: str | None = None
    disable_any_whitespace: bool | None = None
    """JSON is always written with fixed white space."""
    disable_fallback: bool | None = None
    """There is one grammar engine."""
    disable_additional_properties: Unsupported = None
    whitespace_pattern: Unsupported = None
    structural_tag: Unsupported = None

    def constraints(self) -> Iterator[Constraint]:
        if self.json_ is not None:
            yield _schema(self.json_, "structured_outputs")
        if self.json_object:
            yield JSON_OBJECT
        if self.choice is not None:
            yield Choices(self.choice)
        if self.regex is not None:
            yield Regex(self.regex)
        if self.grammar is not None:
            yield Grammar(self.grammar)


class ConstraintFields(StrictModel):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # These are vLLM's older names.
    guided_json: object = None
    guided_choice: Texts | None = None
    guided_regex: str = ""
    guided_grammar: str = ""
    # These are SGLang's, llama-server's and Ollama's.
    json_schema: object = None
    regex: str = ""
    ebnf: str = ""
    grammar: str = ""
    format: object = None

    def to_constraint(self) -> tuple[str, Constraint | None]:
        """Returns the constraint, after the name of the field that it came in."""
        return only_constraint(list(self._constraints())) or ("response_format", None)

    def _constraints(self) -> Iterator[tuple[str, Constraint]]:
        form = self.response_format
        if form and form.answer_schema is not None:
            yield "response_format", JsonSchema(form.answer_schema, form.is_strict)
        if self.structured_outputs:
            for constraint in self.structured_outputs.constraints():
                yield "structured_outputs", constraint
        if self.guided_choice:
            yield "guided_choice", Choices(self.guided_choice)
        values = vars(self)
        for name in ("guided_json", "json_schema", "format"):
            if values[name] not in (None, ""):
                yield name, _schema(values[name], name)
        for name in ("guided_regex", "regex"):
            if values[name]:
                yield name, Regex(values[name])
        for name in ("guided_grammar", "ebnf", "grammar"):
            if values[name]:
                yield name, Grammar(values[name])


def _schema(value: object, field: str) -> JsonSchema:
    if value == "json":  # This is how Ollama asks for any object.
        return JSON_OBJECT
    if isinstance(value, str):
        return JsonSchema(load_object(value, field))
    if not isinstance(value, dict):
        raise invalid(field, "a JSON Schema must be an object, or the text of one")
    return JsonSchema(value)
