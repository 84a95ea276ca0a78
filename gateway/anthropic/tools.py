"""The tools of a request, and its choice among them."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from pdmesh.errors import invalid

from ..request import Json, Tool, Tools
from ..text.parsers.formats import dump
from .content import joined
from .schema import BodyPart, Items, quoted

MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class ToolSpec(BodyPart):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: Json
    input_examples: Items[Json] = Field(default_factory=list)
    strict: bool = False
    eager_input_streaming: bool = True
    allowed_callers: Items[str] = Field(default_factory=lambda: ["direct"])
    defer_loading: bool = False
    cache_control: Any = None

    @field_validator("type")
    @classmethod
    def _refuse_anthropics_tools(cls, kind: str) -> str:
        if kind != "custom":
            raise ValueError(f"{quoted(kind)} is not supported, only tools with an input_schema")
        return kind

    @field_validator("allowed_callers")
    @classmethod
    def _refuse_calls_from_code(cls, callers: list[str]) -> list[str]:
        if "direct" not in callers:
            raise ValueError("must include direct, since code execution is not supported")
        return callers

    def to_tool(self) -> Tool:
        """Chat templates have no place for examples, so they follow the description."""
        examples = f"Example inputs: {dump(self.input_examples)}" if self.input_examples else ""
        description = joined([self.description, examples])
        return Tool(self.name, description or None, self.input_schema, self.strict)


class ToolChoice(BodyPart):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def among(self, specs: Sequence[ToolSpec], referenced: set[str]) -> Tools:
        """A deferred tool is offered only once a result has referred to it, or if it is chosen."""
        if (self.type == "tool") != (self.name is not None):
            raise invalid("tool_choice", "a name goes with the type tool, and with no other")
        if unknown := referenced - {spec.name for spec in specs}:
            raise invalid("messages", f"the tool_reference {quoted(min(unknown))} is not in tools")
        loaded = {*referenced, self.name}
        offered = [
            spec.to_tool() for spec in specs if not spec.defer_loading or spec.name in loaded
        ]
        return Tools(offered, MODES[self.type], self.name, not self.disable_parallel_tool_use)
