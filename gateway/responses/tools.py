"""Reads a request's `tools` and `tool_choice`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from pdmesh.errors import invalid
from pdmesh.openai_shapes import Unsupported

from ..http.bodies import validate
from ..limits import MAX_QUOTED_CHARACTERS, MAX_TOOLS
from ..request import Json, Tool, Tools

MAX_NAMESPACE_DESCRIPTION_CHARACTERS = 1 << 14
"""The description is copied for each function in the namespace."""

Objects = Annotated[list[Json], Field(fail_fast=True)]


def qualified_name(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces, so the model sees this name."""
    return f"{namespace}.{name}" if namespace else name


class Function(BaseModel, strict=True, extra="forbid"):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    """Without it the schema is not enforced, as in a chat completion, so any schema works."""
    defer_loading: Unsupported = None
    # The first two serve only built-in tools, and the last only Anthropic's cache.
    allowed_callers: object = None
    output_schema: object = None
    cache_control: object = None


class Namespace(BaseModel, strict=True, extra="forbid"):
    type: Literal["namespace"]
    name: str
    description: Annotated[str, Field(max_length=MAX_NAMESPACE_DESCRIPTION_CHARACTERS)] = ""
    tools: Objects


class NamedFunction(BaseModel, strict=True, extra="forbid"):
    type: Literal["function"]
    name: str
    namespace: str | None = None

    @property
    def qualified_name(self) -> str:
        return qualified_name(self.namespace, self.name)


class AllowedTools(BaseModel, strict=True, extra="forbid"):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction], Field(fail_fast=True)]


class OfferedTools:
    def __init__(self, given: Sequence[Json]) -> None:
        self._tools: list[Tool] = []
        self.namespaces: dict[str, str] = {}
        """The namespace of each function that has one, by its qualified name."""
        self.echo = [self._add(tool, f"tools[{index}]") for index, tool in enumerate(given)]
        """The tools as a reply repeats them."""

    def choose(self, choice: object, is_parallel: bool) -> Tools:
        if isinstance(choice, str):
            return Tools(self._tools, choice, None, is_parallel)
        if isinstance(choice, dict) and choice.get("type") == "function":
            name = validate(NamedFunction, choice, "tool_choice").qualified_name
            return Tools(self._tools, "required", name, is_parallel)
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = validate(AllowedTools, choice, "tool_choice")
            names = {function.qualified_name for function in allowed.tools}
            return Tools(self._tools, allowed.mode, None, is_parallel, names)
        raise invalid("tool_choice", "must be none, auto, required, a function or allowed_tools")

    def _add(self, given: Json, path: str) -> Json:
        if given.get("type") != "namespace":
            return self._add_function(given, path)
        namespace = validate(Namespace, given, path)
        functions = [
            self._add_function(function, f"{path}.tools[{index}]", namespace)
            for index, function in enumerate(namespace.tools)
        ]
        return dict(namespace) | {"tools": functions}

    def _add_function(self, given: Json, path: str, namespace: Namespace | None = None) -> Json:
        _check_function(given, path)
        if len(self._tools) == MAX_TOOLS:
            raise invalid("tools", f"at most {MAX_TOOLS} functions are allowed")
        function = validate(Function, given, path)
        name = function.name
        description = function.description
        if namespace:
            name = qualified_name(namespace.name, name)
            description = "\n\n".join(filter(None, [namespace.description, description])) or None
            self.namespaces[name] = namespace.name
        is_strict = bool(function.strict)
        self._tools.append(Tool(name, description, function.parameters, is_strict))
        return {
            "type": "function",
            "name": function.name,
            "description": function.description,
            "parameters": function.parameters,
            "strict": is_strict,
        }


def _check_function(given: Json, path: str) -> None:
    kind = given.get("type")
    if isinstance(kind, str) and kind != "function":
        raise invalid(
            f"{path}.type",
            f"{kind[:MAX_QUOTED_CHARACTERS]} is not supported, since pdmesh has no built-in or "
            "custom tools. Offer a function that the client runs, or turn the tool off, as "
            'web_search="disabled" does in Codex',
        )
    if "function" in given:
        reason = "this API takes a function's name and parameters beside its type, not nested"
        raise invalid(f"{path}.function", reason)
