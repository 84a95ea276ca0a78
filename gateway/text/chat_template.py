"""Renders a chat with the model's Jinja template, in a sandbox and without transformers."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import jinja2.meta

from pdmesh.checkpoint import vocabulary
from pdmesh.config.gateway import ReasoningParser, ToolCallParser
from pdmesh.errors import RequestError, StartupError, invalid

from ..limits import MAX_QUOTED_CHARACTERS, MAX_TEXT_CHARACTERS
from ..request import Chat
from . import conversation
from .parsers.model_format import ModelFormat
from .sandbox import Sandbox, render_within_limits
from .tokenizer import load_tokenizer

MAX_ERROR_CHARACTERS = 500


@dataclass(frozen=True)
class ChatSettings:
    """The gateway's settings of the same names."""

    tool_call_parser: ToolCallParser = "auto"
    reasoning_parser: ReasoningParser = "none"
    chat_template: str | None = None


DEFAULT_SETTINGS = ChatSettings()


class ChatTemplate:
    """A model may have no template. Then every chat is refused, and prompts still work."""

    def __init__(self, folder: Path, settings: ChatSettings = DEFAULT_SETTINGS) -> None:
        self._folder = folder
        self._settings = settings
        self._special_tokens = vocabulary.special_tokens(folder)
        self._template: jinja2.Template | None = None
        variables: set[str] = set()
        if source := _read_source(folder):
            self._template, variables = _compile(source, folder)
        self._options = variables - {"messages", "tools", *self._special_tokens}
        """The variables that a request may set through `chat_template_kwargs`."""
        self.format = ModelFormat.choose(
            source, load_tokenizer(folder), settings.tool_call_parser, settings.reasoning_parser
        )
        self._knows_tools = "tools" in variables and self.format.is_taught

    def __reduce__(self) -> tuple[Callable[..., "ChatTemplate"], tuple[Path, ChatSettings]]:
        """A job carries only these, and the process that runs it has its own template."""
        return load_chat_template, (self._folder, self._settings)

    def render(self, chat: Chat, max_characters: int = MAX_TEXT_CHARACTERS) -> str:
        if self._template is None:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        if unknown := chat.template_options.keys() - self._options:
            reason = f"this model's template takes no {min(unknown)[:MAX_QUOTED_CHARACTERS]}"
            raise invalid("chat_template_kwargs", reason)
        messages = chat.messages
        tools = chat.tools.offered if chat.tools.callable else []
        if not self._knows_tools:
            messages = conversation.as_plain_messages(messages, tools, self.format.calls)
            tools = []
        variables = {
            "add_generation_prompt": True,
            **chat.template_options,
            "messages": messages,
            "tools": conversation.for_template(tools) or None,
            **self._special_tokens,
        }
        try:
            return render_within_limits(self._template, variables, max_characters)
        except RequestError:
            raise
        except Exception as error:  # noqa: BLE001 - a template is a program, and can raise anything
            reason = str(error)[:MAX_ERROR_CHARACTERS]
            raise invalid("messages", f"the chat template refused them: {reason}") from None


@functools.cache
def load_chat_template(folder: Path, settings: ChatSettings) -> ChatTemplate:
    return ChatTemplate(folder, settings)


def _read_source(folder: Path) -> str:
    path = folder / "chat_template.jinja"
    if path.exists():
        return path.read_text("utf-8")
    source = vocabulary.tokenizer_config(folder).get("chat_template")
    if isinstance(source, list):
        source = next((item["template"] for item in source if item["name"] == "default"), None)
    return str(source or "")


def _compile(source: str, folder: Path) -> tuple[jinja2.Template, set[str]]:
    """Returns the template, and the names of the variables that it reads."""
    environment = Sandbox()
    # A `generation` block only marks text for training, so it becomes a plain `with` block.
    source = re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", r"\1\2with\3", source)
    try:
        variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        return environment.from_string(source), variables
    except jinja2.TemplateError as error:
        raise StartupError(f"can't read the chat template in {folder}: {error}") from None
