"""Chooses a model's formats from its chat template or the settings, and applies them to a chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pdmesh.config.parsers import ReasoningParser, ToolCallParser

from ...request import Chat, Tool, Tools
from ..tokenizer import Tokenizer
from . import granite, mistral
from .deepseek import DeepSeek
from .deepseek_dsml import DeepSeekDsml
from .formats import THINK_TAGS, CallFormat, OutputFormat, ReasoningFormat
from .hermes import Hermes
from .llama3 import Llama3
from .qwen3_xml import Qwen3Xml
from .tagged_rules import enforced_types
from .value_types import ParameterTypes, ToolSchema

CALL_FORMATS: dict[ToolCallParser, type[CallFormat]] = {
    "deepseek_dsml": DeepSeekDsml,
    "deepseek_v3": DeepSeek,
    "mistral": mistral.Mistral,
    "granite": granite.Granite,
    "qwen3_xml": Qwen3Xml,
    "hermes": Hermes,
    "llama3_json": Llama3,
}
"""The first format that a template teaches is chosen. Hermes' templates may be based on Llama's."""
FOREIGN_TAGS = ("<invoke name=", "<tool_calls>")
"""MiniMax and Apriel teach formats that have no parser here, with tags that look like Hermes'."""
PROMPT_ENDING_TOKENS = 64
"""This many tokens hold a thought's marker and the space after it, even at one character each."""


@dataclass(frozen=True)
class ModelFormat:
    calls: CallFormat
    is_taught: bool
    """Whether the template is to be given tools and calls. If not, they go into it as text."""
    reasoning: ReasoningFormat | None
    always_splits_thought: bool
    """If not, a thought is split off only for a chat that asks for that."""

    @classmethod
    def choose(
        cls,
        template: str,
        tokenizer: Tokenizer,
        tool_call_parser: ToolCallParser,
        reasoning_parser: ReasoningParser,
    ) -> Self:
        taught = (each for each in CALL_FORMATS.values() if each.is_taught_by(template))
        is_foreign = any(tag in template for tag in FOREIGN_TAGS)
        calls = CALL_FORMATS.get(tool_call_parser) or (None if is_foreign else next(taught, None))
        reasoning = _reasoning_format(template, tokenizer, reasoning_parser)
        # A client could not find a thought in the text if its markers are left out of that.
        end_id = tokenizer.marker_ids.get(reasoning.end) if reasoning else None
        always_splits = reasoning_parser != "none" or end_id in tokenizer.special_ids
        return cls((calls or Hermes)(template), calls is not None, reasoning, always_splits)

    def describe(self) -> str:
        name = next(name for name, each in CALL_FORMATS.items() if type(self.calls) is each)
        calls = f"tool calls are read as {name}"
        if not self.is_taught:
            calls += ", which the gateway asks for since it knows none in the chat template"
        if self.reasoning is None:
            return f"{calls}, and no thought is split off"
        thoughts = f"{calls}, and a thought ends at {self.reasoning.end!r}"
        if self.always_splits_thought:
            return thoughts
        return f"{thoughts}; --reasoning-parser auto splits it off every chat completion"

    def output_format(
        self, chat: Chat, prompt: Sequence[int], tokenizer: Tokenizer, is_constrained: bool
    ) -> OutputFormat:
        is_asked = chat.wants_thought_apart or chat.reasoning_effort is not None
        reasoning = self.reasoning if self.always_splits_thought or is_asked else None
        begun = chat.messages[-1]["content"].strip() if chat.continues_final_message else ""
        begins_in_thought = False
        continues_thought = False
        if reasoning:
            answer = _answer_so_far(begun, prompt, tokenizer, reasoning)
            begins_in_thought = answer.rfind(reasoning.start) > answer.rfind(reasoning.end)
            continues_thought = begins_in_thought and not answer.endswith(reasoning.start)
            # Only an answer that has not begun may yet open a thought.
            reasoning = reasoning if begins_in_thought or not answer else None
        tools = chat.tools
        return OutputFormat(
            reasoning=reasoning,
            begins_in_thought=begins_in_thought,
            continues_thought=continues_thought,
            calls=self.calls if tools.callable else None,
            tools={tool.name: self._parameter_types(tool, tools) for tool in tools.callable},
            is_forced=tools.is_forced,
            is_single_call=not tools.is_parallel,
            is_constrained=is_constrained,
        )

    def _parameter_types(self, tool: Tool, tools: Tools) -> ParameterTypes:
        if not self.calls.has_bare_values:
            return {}
        schema = ToolSchema(tool.parameters or {})
        return enforced_types(schema) if tools.is_enforced(tool) else schema.parameter_types()


def _answer_so_far(
    begun: str, prompt: Sequence[int], tokenizer: Tokenizer, reasoning: ReasoningFormat
) -> str:
    """Returns the text that is continued, after any marker that the template has put before it."""
    num_tokens = len(begun.encode()) + PROMPT_ENDING_TOKENS
    ending = tokenizer.decode(prompt[-num_tokens:], skip_special=False)
    before = ending.rstrip().removesuffix(begun).rstrip()
    markers = (reasoning.start, reasoning.end)
    return next((marker for marker in markers if before.endswith(marker)), "") + begun


def _reasoning_format(
    template: str, tokenizer: Tokenizer, parser: ReasoningParser
) -> ReasoningFormat | None:
    granite_format = granite.REASONING_3_3
    if granite.REASONING_3_2.start in template:
        granite_format = granite.REASONING_3_2
    by_name = {"granite": granite_format, "mistral": mistral.REASONING, "qwen3": THINK_TAGS}
    if parser in by_name:
        return by_name[parser]
    for each in by_name.values():
        if all(marker in template for marker in each.markers):
            return each
    # A template may only open the thought, only drop earlier ones, or leave it all to the model.
    has_tags = any(tag in template or tag in tokenizer.marker_ids for tag in THINK_TAGS.markers)
    return THINK_TAGS if has_tags else None
