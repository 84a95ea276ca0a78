"""Turns a chat's `chat_template_kwargs` and `reasoning_effort` into its template's variables."""

from collections.abc import Mapping

from pdmesh.errors import invalid

from ..limits import MAX_QUOTED_CHARACTERS
from ..request import REASONING_EFFORTS, Chat, Json
from .parsers.formats import ReasoningFormat
from .sandbox import SandboxedTemplate

EFFORT = "reasoning_effort"
SWITCHES = ("enable_thinking", "thinking")
"""These are the names by which templates turn thinking on and off."""
NO_EFFORT, *LEVELS = REASONING_EFFORTS
NO_EFFORT_SPELLINGS = (NO_EFFORT, "no_think")
GREETING = [{"role": "user", "content": "Hello"}]


class TemplateOptions:
    def __init__(self, template: SandboxedTemplate, reasoning: ReasoningFormat | None) -> None:
        self._template = template
        self._switches = [name for name in SWITCHES if name in template.options]
        prompt = self._greeting({}) or ""
        self._opens_thought = reasoning is not None and prompt.rstrip().endswith(reasoning.start)
        self._efforts = self._nearest_efforts() if EFFORT in template.options else {}

    def of(self, chat: Chat) -> Json:
        given = chat.template_options
        options = {name: value for name, value in given.items() if name in self._template.options}
        for name in sorted(given.keys() - options.keys()):
            if not self._can_do_without(name, given[name]):
                reason = f"this model's template takes no {name[:MAX_QUOTED_CHARACTERS]}"
                raise invalid("chat_template_kwargs", reason)
        options = self._thinking_options(chat) | options
        adds_prompt = chat.adds_generation_prompt
        if adds_prompt is None:
            adds_prompt = bool(
                options.get("add_generation_prompt", not chat.continues_final_message)
            )
        if adds_prompt and chat.continues_final_message:
            raise invalid("continue_final_message", "it can't be used with add_generation_prompt")
        return options | {"add_generation_prompt": adds_prompt}

    def _can_do_without(self, name: str, value: object) -> bool:
        """A switch may go by another name in this template, or ask for what the model does."""
        if name not in SWITCHES or not isinstance(value, bool):
            return False
        can_switch = bool(self._switches) or self._efforts.get(NO_EFFORT) in NO_EFFORT_SPELLINGS
        return can_switch or value == self._opens_thought

    def _thinking_options(self, chat: Chat) -> Json:
        given = chat.template_options
        effort = given.get(EFFORT, chat.reasoning_effort)
        is_on = None if effort is None else effort not in NO_EFFORT_SPELLINGS
        is_on = next((bool(given[name]) for name in SWITCHES if name in given), is_on)
        if is_on is None:
            return {}
        options: Json = dict.fromkeys(self._switches, is_on)
        effort = chat.reasoning_effort
        if is_on and effort in (None, NO_EFFORT):
            # Without a switch, the effort is all that can turn thinking on.
            effort = None if self._switches or self._opens_thought else "medium"
        elif not is_on and (effort is not None or not self._switches):
            effort = NO_EFFORT
        if effort in self._efforts:
            options[EFFORT] = self._efforts[effort]
        return options

    def _nearest_efforts(self) -> dict[str, str]:
        """Most templates refuse some efforts. Of two that are as near, the higher one is taken."""

        def is_taken(effort: str) -> bool:
            return self._greeting({EFFORT: effort}) is not None

        nearest = {}
        if taken := [index for index, level in enumerate(LEVELS) if is_taken(level)]:
            for index, level in enumerate(LEVELS):
                distances = {other: abs(other - index) for other in reversed(taken)}
                nearest[level] = LEVELS[min(distances, key=distances.__getitem__)]
        if spelling := next(filter(is_taken, NO_EFFORT_SPELLINGS), None):
            nearest[NO_EFFORT] = spelling
        elif taken and not self._switches:
            nearest[NO_EFFORT] = LEVELS[taken[0]]
        return nearest

    def _greeting(self, options: Mapping[str, object]) -> str | None:
        return self._template.try_render(GREETING, None, {"add_generation_prompt": True, **options})
