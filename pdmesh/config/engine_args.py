"""The value of `engine_args`: another engine's own flags, kept as one line of shell words."""

import json
import shlex
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any

from pydantic import BeforeValidator

from pdmesh.config.names import is_flag


def to_words(options: Mapping[str, Any]) -> list[str]:
    """Spells options as flags. True is a bare flag, and false is its `--no-` form."""
    words = []
    for key, value in options.items():
        # What follows a dot is a key within the flag's JSON value, and keeps its underscores.
        name, dot, inner_key = str(key).partition(".")
        flag = name.replace("_", "-") if name.startswith("-") else f"--{name.replace('_', '-')}"
        if dot:
            words += [f"{flag}.{inner_key}", _to_word(value)]
        elif value is True or value is None:
            words.append(flag)
        elif value is False:
            words.append(_negated(flag))
        elif isinstance(value, list):
            words += [flag, *map(_to_word, value)]
        else:
            words += [flag, _to_word(value)]
    return words


def _negated(flag: str) -> str:
    name = flag.lstrip("-")
    return f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}"


def _to_word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def flags_in(engine_args: str | None) -> dict[str, str | None]:
    """Returns each flag with its first value, and with dashes for underscores as vLLM reads it."""
    flags: dict[str, str | None] = {}
    for word, following in pairwise([*shlex.split(engine_args or ""), ""]):
        if is_flag(word):
            name, equals, value = word.partition("=")
            if not (equals or is_flag(following)):
                value = following
            flags[name.partition(".")[0].replace("_", "-")] = value or None
    return flags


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
