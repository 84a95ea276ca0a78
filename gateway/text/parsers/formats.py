"""What a model's format must supply, so that the model is asked, constrained and parsed in it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from ...request import Json, Tool
from ..cursor import Cursor, Reading
from ..lark import LarkWriter
from .value_types import ParameterTypes


class NotACallError(Exception):
    """What has been read since the opener, or since the last call, is no call of a known tool."""


class CallSink(Protocol):
    @property
    def is_cut_off(self) -> bool:
        """Whether the token limit has ended the answer here, so that nothing may be closed."""

    def begin(self, name: str) -> ParameterTypes:
        """Raises `NotACallError` if there is no such tool. Otherwise the client has the call."""

    def write(self, arguments: str) -> None:
        """Takes the next piece of the arguments, as JSON."""

    def end(self) -> None: ...


class CallFormat(ABC):
    """An opener begins a block, which has one call or several."""

    openers: tuple[str, ...]
    markers: tuple[str, ...]
    """All the texts of this format for which a tokenizer may have tokens."""
    bare_start: ClassVar[str] = ""
    """The character with which an answer may begin a block that has no opener."""
    has_bare_values: ClassVar[bool] = False
    """Whether strings have no quotes, so that only a tool's schema tells 12 from "12"."""

    def __init__(self, template: str) -> None:  # noqa: B027 - most formats have no variants
        """The chat template's source tells a format's variants apart."""

    @staticmethod
    @abstractmethod
    def is_taught_by(template: str) -> bool: ...

    @abstractmethod
    def read_calls(self, cursor: Cursor, calls: CallSink) -> Reading[None]:
        """Reads the rest of a block after its opener, or raises `NotACallError`."""

    @abstractmethod
    def call_rule(self, tool: Tool, is_enforced: bool, writer: LarkWriter) -> str:
        """Returns the grammar of one call. It follows the tool's schema if that is enforced."""

    @abstractmethod
    def calls_rule(self, call: str, is_single: bool, writer: LarkWriter) -> str:
        """Returns the grammar of the rest of a block after its opener, given that of a call."""

    @abstractmethod
    def write_calls(self, calls: Sequence[Json]) -> str:
        """Writes calls as the model would. Each has a `name`, and `arguments` as an object."""

    def describe_tools(self, functions: Sequence[Json]) -> str:
        """Returns a system prompt for a template that has no words of its own about tools."""
        listed = "\n".join(map(dump, functions))
        return (
            f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
            "If one of them can help, or knows something that you do not, call it by writing "
            f"only:\n{self.example_call()}\nOtherwise, answer in plain words."
        )

    def example_call(self) -> str:
        return self.write_calls([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])

    def template_call_id(self, call_id: str) -> str:
        """Returns a call's id in a form that the chat template accepts."""
        return call_id


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    answer_start: str = ""
    answer_end: str = ""
    """Some models also put markers around what follows the thought."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.start, self.end, self.answer_start, self.answer_end]))

    def write(self, thought: str, answer: str) -> str:
        answer = f"{self.answer_start}{answer}{self.answer_end}" if answer else ""
        return f"{self.start}{thought}{self.end}{answer}"


THINK_TAGS = ReasoningFormat("<think>", "</think>")


@dataclass(frozen=True)
class OutputFormat:
    """How the answers to one request are read. By default they are plain text."""

    reasoning: ReasoningFormat | None = None
    begins_in_thought: bool = False
    """Whether the prompt has opened the thought."""
    continues_thought: bool = False
    """Whether the prompt has some of the thought's text too, so that leading space counts."""
    calls: CallFormat | None = None
    tools: Mapping[str, ParameterTypes] = field(default_factory=dict)
    """The tools that may be called, by name."""
    is_forced: bool = False
    is_single_call: bool = False
    is_constrained: bool = False

    @property
    def markers(self) -> list[str]:
        formats = [self.reasoning, self.calls]
        return [marker for each in formats if each for marker in each.markers]


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
