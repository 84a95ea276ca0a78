"""The value of `engine_args`: another engine's own flags, kept as one line of shell words."""

import json
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator


def to_words(options: Mapping[str, Any]) -> list[str]:
    """Spells options as flags. True is a bare flag, and false is its `--no-` form."""
    words = []
    for key, value in options.items():
        name = str(key).removeprefix("--").replace("_", "-")
        if value is True or value is None:
            words.append(f"--{name}")
        elif value is False:
            words.append(f"--{name[3:]}" if name.startswith("no-") else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(_to_word, value)]
        else:
            words += [f"--{name}", _to_word(value)]
    return words


def _to_word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def flags_in(engine_args: str | None) -> list[str]:
    """Returns the flags without their values, with dashes for underscores as vLLM reads them."""
    words = shlex.split(engine_args or "")
    names = (word.partition("=")[0].partition(".")[0] for word in words if word.startswith("-"))
    return [name.replace("_", "-") for name in names if name.lstrip("-")[:1].isalpha()]


def _to_line(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = json.loads(value)
    if isinstance(value, Mapping):
        words = to_words(value)
    elif isinstance(value, list):
        words = list(map(_to_word, value))
    elif isinstance(value, str):
        words = shlex.split(value)
    else:
        return value
    if words and not words[0].startswith("-"):
        raise ValueError("expected flags such as --enforce-eager, or a mapping of them")
    return shlex.join(words)


EngineArgs = Annotated[str, BeforeValidator(_to_line)]
