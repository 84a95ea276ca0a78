"""Renders a conversation so that nothing of it is lost, and changes as little of it as it can.

At start-up, short samples show which rewrites a template needs. A conversation is then tried in
these forms, and the first whose prompt has all of it is taken:

    as it is ──▶ with those rewrites ──▶ with calls and results as text ──▶ with the tools too
"""

import re
from collections.abc import Collection, Mapping, Sequence

from pdmesh.errors import invalid

from ..request import Json, Tool
from . import conversation as rewrites
from .conversation import Conversation, Rewrite, template_tool
from .messages import template_call, template_message
from .outline import SCHEMA, Outline
from .parsers.model_format import ModelFormat
from .sandbox import SandboxedTemplate, TemplateRefusedError

SAMPLES: tuple[tuple[str, *tuple[Rewrite, ...]], ...] = (
    ("user", rewrites.complete_tools, rewrites.content_as_parts),
    ("user assistant user", rewrites.blank_thoughts),
    ("system user assistant user", rewrites.system_as_user),
    ("user user assistant assistant user", rewrites.merged_turns),
    ("system system user", rewrites.one_system_message),
    ("user system assistant system user", rewrites.later_system_as_user),
    ("user empty user", rewrites.filled_empty_answers),
    ("system assistant user", rewrites.opened_by_user),
    ("system", rewrites.opened_by_user),
    ("tools user", rewrites.tools_as_text),
    ("bare_tools user", rewrites.complete_tools),
    (
        "tools user call tool assistant user call tool",
        rewrites.named_results,
        rewrites.arguments_as_text,
        rewrites.calls_as_text,
    ),
    ("tools system user call tool", rewrites.system_as_user),
    ("tools call tool user", rewrites.opened_by_user),
    ("tools user call tool user", rewrites.answered_before_user),
    ("tools user call tool call tool system user", rewrites.answered_before_user),
    ("tools user two_calls tool tool", rewrites.one_call_a_turn),
    ("tools user text_and_call tool assistant user", rewrites.text_before_calls),
    ("tools user malformed_call tool", rewrites.arguments_as_objects),
)
"""Each sample comes with the rewrites that may mend it, the best first."""
THOUGHT_SAMPLE = "tools user thought user thought_and_call tool"
AS_TEXT = frozenset([rewrites.calls_as_text, rewrites.results_as_text])
ALTERNATING = frozenset(
    [
        rewrites.one_system_message,
        rewrites.later_system_as_user,
        rewrites.merged_turns,
        rewrites.opened_by_user,
    ]
)
PLAIN_ROLES = re.compile(r"(system )?user( assistant user)*")


class Replayer:
    def __init__(self, template: SandboxedTemplate, model_format: ModelFormat) -> None:
        self._template = template
        self._format = model_format
        always = _certain_rewrites(template, model_format)
        needed = self._needed_rewrites(always | {rewrites.developer_as_system})
        if self._shows_thoughts_only_in_text(needed):
            always |= {rewrites.thoughts_in_text}
        needed |= always
        as_text = needed | AS_TEXT | ALTERNATING | {rewrites.results_in_call_order}
        self._forms = [always, needed, as_text, as_text | {rewrites.tools_as_text}]
        self._needed = needed
        self._shows_plain_chats = self._shows("system user assistant user assistant user", always)
        self.always_leaves_out = self._left_out(self._outline("user assistant user"), needed, {})
        """What the template omits even of a plain chat. It means to, so no prompt is checked."""

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Tool],
        options: Mapping[str, object],
        max_characters: int,
    ) -> str:
        given = Conversation(messages, list(map(template_tool, tools)) or None, self._format)
        is_sure = self.always_leaves_out or (self._shows_plain_chats and _is_plain(given))
        tried = None
        for form in self._forms:
            chat = given.rewritten(form)
            if chat == tried:
                continue
            tried = chat
            try:
                prompt = self._template.render(chat.messages, chat.tools, options, max_characters)
            except TemplateRefusedError as error:
                fault = f"refused them: {error}"
            else:
                if is_sure or not (part := self._left_out(Outline(given), form, options)):
                    return prompt
                fault = f"leaves out {part}"
            if form <= self._needed:  # A fault in a later form says little of what the client sent.
                reason = f"the chat template {fault}"
        raise invalid("messages", reason)

    def _left_out(
        self, outline: Outline, form: Collection[Rewrite], options: Mapping[str, object]
    ) -> str | None:
        """Nothing is known to be left out by a template that refuses the outline."""
        prompt = self._prompt(outline, form, options)
        return None if prompt is None else outline.missing_from(prompt)

    def _needed_rewrites(self, needed: frozenset[Rewrite]) -> frozenset[Rewrite]:
        for sample, *remedies in SAMPLES:
            forms = [needed, *(needed | {remedy} for remedy in remedies)]
            needed = next((form for form in forms if self._shows(sample, form)), needed)
        return needed

    def _shows_thoughts_only_in_text(self, form: frozenset[Rewrite]) -> bool:
        reasoning = self._format.reasoning
        source = self._template.source
        # A template that has a field for thoughts may drop them, but then it means to.
        if reasoning is None or reasoning.start not in source or rewrites.THOUGHT in source:
            return False
        in_text = form | {rewrites.thoughts_in_text}
        return not self._shows(THOUGHT_SAMPLE, form) and self._shows(THOUGHT_SAMPLE, in_text)

    def _shows(self, sample: str, form: Collection[Rewrite]) -> bool:
        outline = self._outline(sample)
        prompt = self._prompt(outline, form, {})
        return prompt is not None and outline.missing_from(prompt) is None

    def _outline(self, sample: str) -> Outline:
        return Outline(_sample(sample.split(), self._format), has_thoughts=True)

    def _prompt(
        self, outline: Outline, form: Collection[Rewrite], options: Mapping[str, object]
    ) -> str | None:
        chat = outline.conversation.rewritten(form)
        options = {"add_generation_prompt": True, **options}
        return self._template.try_render(chat.messages, chat.tools, options)


def _certain_rewrites(template: SandboxedTemplate, model_format: ModelFormat) -> frozenset[Rewrite]:
    """Returns the rewrites whose need no prompt shows, such as for a role that the model lacks."""
    source = template.source
    certain: set[Rewrite] = {rewrites.acceptable_call_ids, rewrites.thoughts_by_every_name}
    if not re.search(r"""["']developer["']""", source):
        certain.add(rewrites.developer_as_system)
    knows_calls = model_format.is_taught and (template.reads_tools or "tool_calls" in source)
    if not knows_calls:
        certain |= AS_TEXT
    if not (knows_calls and template.reads_tools):
        certain.add(rewrites.tools_as_text)
    if not (knows_calls and "tool_call_id" in source):
        certain.add(rewrites.results_in_call_order)
    return frozenset(certain)


def _is_plain(chat: Conversation) -> bool:
    if chat.tools or any("tool_calls" in message for message in chat.messages):
        return False
    return PLAIN_ROLES.fullmatch(" ".join(each["role"] for each in chat.messages)) is not None


def _sample(words: Sequence[str], model_format: ModelFormat) -> Conversation:
    call = template_call("call_1", "f", "{}")
    answers = {
        "empty": template_message("assistant", None),
        "thought": template_message("assistant", "Text", reasoning_content="Text"),
        "call": template_message("assistant", None, tool_calls=[call]),
        "two_calls": template_message("assistant", None, tool_calls=[call, call]),
        "text_and_call": template_message("assistant", "Text", tool_calls=[call]),
        "thought_and_call": template_message(
            "assistant", None, reasoning_content="Text", tool_calls=[call]
        ),
        "malformed_call": template_message(
            "assistant", None, tool_calls=[template_call("call_1", "f", "{")]
        ),
        "tool": template_message("tool", "Text", tool_call_id="call_1"),
    }
    tools = {"tools": Tool("f", "Text", SCHEMA), "bare_tools": Tool("f")}
    offered = [template_tool(tools[word]) for word in words if word in tools]
    messages = [
        answers.get(word) or template_message(word, "Text") for word in words if word not in tools
    ]
    return Conversation(messages, offered or None, model_format)
