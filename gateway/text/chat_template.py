"""Renders a chat with the model's Jinja template, in a sandbox and without transformers."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdmesh.checkpoint import vocabulary
from pdmesh.errors import StartupError, invalid

from ..limits import MAX_QUOTED_CHARACTERS
from ..request import Chat
from . import tool_calls


class ChatTemplate:
    """A model may have no template. Then every chat is refused, and prompts still work."""

    def __init__(self, folder: Path) -> None:
        self._special_tokens = vocabulary.special_tokens(folder)
        self._template: jinja2.Template | None = None
        variables: set[str] = set()
        if source := _read_source(folder):
            self._template, variables = _compile(source, folder)
        self._options = variables - {"messages", "tools", *self._special_tokens}
        """The variables that a request may set through `chat_template_kwargs`."""
        self._knows_tools = "tools" in variables and tool_calls.CALL_START in source

    def render(self, chat: Chat) -> str:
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
            return self._template.render(variables)
        except Exception as error:  # noqa: BLE001 - a template is a program, and can raise anything
            raise invalid("messages", f"the chat template refused them: {error}") from None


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
    # These are the settings and helpers that published templates are written against.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    environment.filters["tojson"] = _to_json
    # A `generation` block only marks text for training, so it becomes a plain `with` block.
    source = re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", r"\1\2with\3", source)
    try:
        variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        return environment.from_string(source), variables
    except jinja2.TemplateError as error:
        raise StartupError(f"can't read the chat template in {folder}: {error}") from None


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _to_json(value: object, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)
