"""Finds the text of a model's chat templates, where transformers looks for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdmesh.checkpoint import vocabulary
from pdmesh.checkpoint.files import read_json
from pdmesh.errors import StartupError

JINJA_OPENERS = ("{{", "{%")


@dataclass(frozen=True)
class TemplateSources:
    """A model that lacks one of the two templates has an empty text for it."""

    origin: str
    """This is where they come from, for errors."""
    default: str
    tool_use: str = ""
    """It takes the place of the default in a chat that offers tools."""


def read_sources(folder: Path, setting: str | None) -> TemplateSources:
    """`setting` is `chat_template`: a template, or the path of one."""
    if setting is not None:
        return TemplateSources("--chat-template", _given_source(setting))
    named = (
        _separate_files(folder)
        or _named_in(vocabulary.tokenizer_config(folder), folder / "tokenizer_config.json")
        or _named_in(read_json(folder / "chat_template.json"), folder / "chat_template.json")
    )
    return TemplateSources(str(folder), named.get("default", ""), named.get("tool_use", ""))


def _given_source(setting: str) -> str:
    if any(opener in setting for opener in JINJA_OPENERS):
        return setting
    path = Path(setting).expanduser()
    source = _read_text(path, "; --chat-template takes a Jinja file, or the template itself")
    if path.suffix == ".json":
        source = _named_in(read_json(path), path).get("default", "")
    if not any(opener in source for opener in JINJA_OPENERS):
        raise StartupError(f"{path} holds no Jinja template; check --chat-template")
    return source


def _separate_files(folder: Path) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    return {name: _read_text(path) for name, path in paths.items() if path.exists()}


def _named_in(config: dict[str, Any], path: Path) -> dict[str, str]:
    value = config.get("chat_template") or {}
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {item.get("name"): item.get("template") for item in value}
    named: dict[str, Any] = value if isinstance(value, dict) else {"default": value}
    if not all(isinstance(source, str) for source in named.values()):
        raise StartupError(f"chat_template in {path} is no text, and no list of named templates")
    return named


def _read_text(path: Path, hint: str = "") -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise StartupError(f"can't read the chat template {path}: {reason}{hint}") from None
