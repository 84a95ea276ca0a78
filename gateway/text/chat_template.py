"""Renders a chat with the model's Jinja template, in a sandbox and without transformers."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from pdmesh.checkpoint import vocabulary
from pdmesh.config.parsers import ReasoningParser, ToolCallParser
from pdmesh.errors import StartupError, invalid

from ..limits import MAX_TEXT_CHARACTERS
from ..request import Chat, Json
from .parsers.model_format import ModelFormat
from .replay import Replayer
from .sandbox import SandboxedTemplate
from .template_files import TemplateSources, read_sources
from .template_options import TemplateOptions
from .tokenizer import load_tokenizer

log = logging.getLogger(__name__)

CUT_MARK = "PDMESH_CONTINUES_HERE"
"""A message that is continued ends with this and a space, which shows whether a template trims."""


@dataclass(frozen=True)
class ChatSettings:
    """The gateway's settings of the same names."""

    tool_call_parser: ToolCallParser = "auto"
    reasoning_parser: ReasoningParser = "none"
    chat_template: str | None = None


DEFAULT_SETTINGS = ChatSettings()


class ChatTemplate:
    """A model may have no template. Then every chat is refused, and prompts still work."""

    def __init__(
        self,
        folder: Path,
        settings: ChatSettings = DEFAULT_SETTINGS,
        sources: TemplateSources | None = None,
    ) -> None:
        """Only a background process gives `sources`, which the gateway has read."""
        is_start_up = sources is None
        sources = sources or read_sources(folder, settings.chat_template)
        self._arguments = (folder, settings, sources)
        self.format = ModelFormat.choose(
            sources.tool_use or sources.default,
            load_tokenizer(folder),
            settings.tool_call_parser,
            settings.reasoning_parser,
        )
        self._default = self._renderer(sources.default, folder, sources.origin)
        self._tool_use = self._renderer(sources.tool_use, folder, sources.origin)
        if is_start_up and self._default and (part := self._default.replayer.always_leaves_out):
            log.warning(
                "the chat template in %s won't show the model all of a chat: of a sample with "
                "three turns it leaves out %s",
                sources.origin,
                part,
            )

    def _renderer(self, source: str, folder: Path, origin: str) -> "_Renderer | None":
        if not source:
            return None
        try:
            template = SandboxedTemplate(source, vocabulary.special_tokens(folder))
        except jinja2.TemplateError as error:
            raise StartupError(f"can't read the chat template in {origin}: {error}") from None
        return _Renderer(template, self.format)

    def __reduce__(self) -> tuple[Callable[..., "ChatTemplate"], tuple[object, ...]]:
        """A job carries the templates' text, since their files may have changed since start-up."""
        return load_chat_template, self._arguments

    def render(self, chat: Chat, max_characters: int = MAX_TEXT_CHARACTERS) -> str:
        renderer = self._tool_use if chat.tools.callable and self._tool_use else self._default
        if renderer is None:
            reason = "this model has no chat template; send a prompt, or serve with --chat-template"
            raise invalid("messages", reason)
        if not chat.messages:
            raise invalid("messages", "is empty")
        return renderer.render(chat, max_characters)


@functools.cache
def load_chat_template(
    folder: Path, settings: ChatSettings, sources: TemplateSources | None = None
) -> ChatTemplate:
    return ChatTemplate(folder, settings, sources)


class _Renderer:
    def __init__(self, template: SandboxedTemplate, model_format: ModelFormat) -> None:
        self.replayer = Replayer(template, model_format)
        self._format = model_format
        self._options = TemplateOptions(template, model_format.reasoning)

    def render(self, chat: Chat, max_characters: int) -> str:
        options = self._options.of(chat)
        if chat.continues_final_message:
            return self._continued(chat, options, max_characters)
        return self._render(chat, chat.messages, options, max_characters)

    def _continued(self, chat: Chat, options: Json, max_characters: int) -> str:
        """Cuts the prompt where the final message's text ends."""
        *earlier, final = chat.messages
        if final.get("tool_calls"):
            raise invalid("continue_final_message", "the final message ends with tool calls")
        begun: str = final["content"]
        marked = final | {"content": f"{begun}{CUT_MARK} "}
        prompt = self._render(chat, [*earlier, marked], options, max_characters)
        prompt, mark, rest = prompt.rpartition(CUT_MARK)
        if mark and begun.strip() in prompt:
            return prompt if rest.startswith(" ") else prompt.rstrip()
        if final["role"] != "assistant" or not earlier:
            raise invalid("continue_final_message", "the chat template changes the final message")
        # The template has rewritten or dropped a thought, so the text follows an opened turn.
        options = options | {"add_generation_prompt": True}
        prompt = self._render(chat, earlier, options, max_characters)
        reasoning = self._format.reasoning
        if reasoning and begun.lstrip().startswith(reasoning.start):
            before, start, after = prompt.rpartition(reasoning.start)
            prompt = before if start and not after.strip() else prompt
        return prompt + begun

    def _render(
        self, chat: Chat, messages: Sequence[Json], options: Json, max_characters: int
    ) -> str:
        tools = chat.tools.offered if chat.tools.callable else []
        return self.replayer.render(messages, tools, options, max_characters)
