"""Keeps secrets out of a result, which people pass around."""

import contextlib
import json
import re
import shlex
from collections.abc import Mapping

from pdmesh.client.gateway import Json
from pdmesh.config.names import is_flag

MASK = "**********"
SECRET_NAME = re.compile(
    r"(?i)token(?!iz)|key|secret|passw|passphrase|_pass$|_pat$|credential|auth(?!or(?!iz))|headers"
)
COUNT = re.compile(r"-?\d{1,9}")
URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
MIN_SOUGHT_LENGTH = 6
"""A shorter secret is masked where it was given. Elsewhere it would match innocent text."""


def _is_secret(name: str, value: str) -> bool:
    """A name such as MAX_DISPATCH_TOKENS speaks of a model's tokens, if its value is a count."""
    if COUNT.fullmatch(value):
        name = re.sub(r"(?i)tokens|token[-_]threshold|per[-_]token", "", name)
    return bool(value and SECRET_NAME.search(name))


def _flag_values(engine_args: str) -> list[tuple[str, str]]:
    """Returns each value with its flag, and each text within a JSON value with its key."""
    found = []
    flag = ""
    for word in shlex.split(engine_args):
        if is_flag(word):
            flag, _, word = word.partition("=")
        found.append((flag, word))

    def note(entries: list[tuple[str, object]]) -> None:
        found.extend((key, value) for key, value in entries if isinstance(value, str))

    for _, value in list(found):
        with contextlib.suppress(ValueError):
            json.loads(value, object_pairs_hook=note)
    return found


class SecretMask:
    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def learn(self, variables: Mapping[str, str]) -> None:
        """A variable may hold several keys, with commas between them."""
        for name, value in variables.items():
            if _is_secret(name, value):
                parts = [value, *map(str.strip, value.split(","))]
                self._secrets |= {part for part in parts if len(part) >= MIN_SOUGHT_LENGTH}

    def learn_flags(self, engine_args: str | None) -> None:
        for name, value in _flag_values(engine_args or ""):
            self.learn({name: value})

    def text(self, text: str) -> str:
        """Masks the secrets that it has learnt, and the credentials in any URL."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return URL_CREDENTIALS.sub(MASK, text)

    def settings(self, values: Json) -> Json:
        """Masks one process's settings, and its `environment`."""
        if engine_args := values.get("engine_args"):
            values = values | {"engine_args": _masked_flags(engine_args)}
        masked = {
            name: self.text(value) if isinstance(value, str) else value
            for name, value in values.items()
        }
        environment = {
            name: MASK if _is_secret(name, value) else self.text(value)
            for name, value in values["environment"].items()
        }
        return masked | {"environment": environment}


def _masked_flags(engine_args: str) -> str:
    words = shlex.split(engine_args)
    for name, value in _flag_values(engine_args):
        if _is_secret(name, value):
            whole = {value: MASK, f"{name}={value}": f"{name}={MASK}"}
            words = [
                whole.get(word, word).replace(json.dumps(value), f'"{MASK}"') for word in words
            ]
    return shlex.join(words)
