"""Renders a chat with the model's Jinja template, in a sandbox and without transformers."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import jinja2
import jinja2.meta

from pdmesh.checkpoint import vocabulary
from pdmesh.errors import RequestError, StartupError, invalid

from ..limits import MAX_QUOTED_CHARACTERS, MAX_TEXT_CHARACTERS
from ..request import Chat
from . import tool_calls
from .sandbox import Sandbox, render_within_limits

MAX_ERROR_CHARACTERS = 500


class ChatTemplate:
    """A model may have no template. Then every chat is refused, and prompts still work."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._special_tokens = vocabulary.special_tokens(folder)
        self._template: jinja2.Template | None = None
        variables: set[str] = set()
        if source := _read_source(folder):
            self._template, variables = _compile(source, folder)
        self._options = variables - {"messages", "tools", *self._special_tokens}
        """The variables that a request may set through `chat_template_kwargs`."""
        self._knows_tools = "tools" in variables and tool_calls.CALL_START in source

    def __reduce__(self) -> tuple[Callable[[Path], "ChatTemplate"], tuple[Path]]:
        """A job carries only the folder, and the process that runs it has its own template."""
        return load_chat_template, (self._folder,)

    def render(self, chat: Chat, max_characters: int = MAX_TEXT_CHARACTERS) -> str:
        if self._template is None:
            raise invalid("messages", "this model has no chat template; send a prompt instead")
        if unknown := chat.template_options.keys() - self._options:
            reason = f"this model's template takes no {min(unknown)[:MAX_QUOTED_CHARACTERS]}"
            raise invalid("chat_template_kwargs", reason)
        messages = chat.messages
        tools = chat.tools.offered if chat.tools.callable else []
        if not self._knows_tools:
            messages = tool_calls.as_plain_messages(messages, tools)
            tools = []
        variables = {
            "add_generation_prompt": True,
            **chat.template_options,
            "messages": messages,
            "tools": tool_calls.for_template(tools) or None,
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
def load_chat_template(folder: Path) -> ChatTemplate:
    return ChatTemplate(folder)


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
