"""The Jinja environment of chat templates, which bounds their steps and the text they write.

Some templates look through all the messages for each message, and indented JSON can be a hundred
times as long as the client's, so a chat's size says too little of its cost.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdmesh.errors import Code, RequestError, invalid

from ..jobs import report_size
from ..limits import MAX_TEMPLATE_STEPS, MAX_TEXT_CHARACTERS
from ..request import Json

SIZE_PER_STEP = 4
"""A step costs a job about as much as this many bytes of a body do."""
JSON_CHARACTERS_PER_STEP = 16
MAX_ERROR_CHARACTERS = 500

_num_steps: ContextVar[int] = ContextVar("num_steps", default=0)


class Sandbox(ImmutableSandboxedEnvironment):
    """Each lookup and each call is a step."""

    def __init__(self) -> None:
        # These are the settings and helpers that published templates are written against.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = _strftime_now
        self.filters["tojson"] = _to_json

    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_steps(1)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_steps(1)
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates read `loop` for each message, and Jinja's own check doubles their cost."""
        if type(obj) is LoopContext:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_steps(1)
        return super().call(context, function, *args, **kwargs)


class TemplateRefusedError(Exception):
    """The template has raised an error, on purpose or not."""


class TextTooLongError(RequestError):
    def __init__(self, max_characters: int) -> None:
        self.reason = f"its text is over {max_characters} characters"
        super().__init__(Code.INVALID, f"messages: {self.reason}", "messages")


class SandboxedTemplate:
    """It is given what transformers gives a template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises `jinja2.TemplateError` if the source doesn't compile."""
        self.source = source
        self._special_tokens = special_tokens
        environment = Sandbox()
        # A `generation` block only marks text for training, so it becomes a plain `with` block.
        source = re.sub(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})", r"\1\2with\3", source)
        self._template = environment.from_string(source)
        variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        self.reads_tools = "tools" in variables
        self.options = variables - {"messages", "tools", *special_tokens}
        """The variables that a request may set through `chat_template_kwargs`."""

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        options: Mapping[str, object],
        max_characters: int = MAX_TEXT_CHARACTERS,
    ) -> str:
        variables = {
            "documents": None,
            **options,
            "messages": messages,
            "tools": tools,
            **self._special_tokens,
        }
        _num_steps.set(0)
        try:
            return _join_within(self._template.generate(variables), max_characters)
        except RequestError:
            raise
        except Exception as error:  # noqa: BLE001 - a template is a program, and can raise anything
            raise TemplateRefusedError(str(error)[:MAX_ERROR_CHARACTERS]) from None

    def try_render(
        self, messages: Sequence[Json], tools: Sequence[Json] | None, options: Mapping[str, object]
    ) -> str | None:
        try:
            return self.render(messages, tools, options)
        except (TemplateRefusedError, RequestError):
            return None


def _join_within(texts: Iterable[str], max_characters: int) -> str:
    parts = []
    num_characters = 0
    for part in texts:
        num_characters += len(part)
        if num_characters > max_characters:
            raise TextTooLongError(max_characters)
        report_size(num_characters)
        parts.append(part)
    return "".join(parts)


def _count_steps(count: int) -> None:
    num_steps = _num_steps.get() + count
    _num_steps.set(num_steps)
    if num_steps > MAX_TEMPLATE_STEPS:
        reason = f"the chat template takes over {MAX_TEMPLATE_STEPS} steps to render them"
        raise invalid("messages", reason)
    report_size(num_steps * SIZE_PER_STEP)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _to_json(value: object, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    encoder = json.JSONEncoder(**options)
    # Indented JSON is counted as it is written. Any other is about as long as the client's.
    is_indented = encoder.indent is not None
    parts = []
    for part in encoder.iterencode(value) if is_indented else [encoder.encode(value)]:
        _count_steps(1 + len(part) // JSON_CHARACTERS_PER_STEP)
        parts.append(part)
    return "".join(parts)
