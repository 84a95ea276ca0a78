"""How large a request may be. Each limit is checked before the work that it bounds."""

from typing import Any

import orjson

from pdmesh.errors import Code, RequestError, invalid

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 8 << 20
MAX_BUFFERED_BYTES = 32 * MAX_BODY_BYTES
"""Of all the bodies that are still arriving."""
MAX_DEPTH = 64
MAX_CONTAINERS = 1 << 16
MAX_KEYS = 1 << 16
MAX_VALUES = 1 << 21
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_SALT_CHARACTERS = 256
MAX_N = 128
MAX_CHOICES = 512
MAX_TOOLS = 128


def load_object(text: bytes | str, field: str | None = None) -> dict[str, Any]:
    """The JSON object in a body, or in one of its fields."""
    try:
        value = orjson.loads(text)
        fault = _fault(value) if isinstance(value, dict) else "is not a JSON object"
    except orjson.JSONDecodeError as error:
        fault = f"is not JSON: {error}"
    if fault:
        raise (
            invalid(field, f"its text {fault}")
            if field
            else RequestError(Code.INVALID, f"the body {fault}")
        )
    return dict(value)


def _fault(body: dict[str, Any]) -> str:
    """Whether it is too deep, or has too many parts to validate quickly."""
    level: list[Any] = [body]
    num_containers = num_values = num_keys = 0
    for _ in range(MAX_DEPTH):
        members = [x.values() if isinstance(x, dict) else x for x in level]
        if (num_values := num_values + sum(map(len, members))) > MAX_VALUES:
            return f"has over {MAX_VALUES} values"
        if (num_keys := num_keys + sum(len(x) for x in level if isinstance(x, dict))) > MAX_KEYS:
            return f"has over {MAX_KEYS} keys"
        level = [
            value
            for values in members
            if not {dict, list}.isdisjoint(map(type, values))
            for value in values
            if isinstance(value, dict | list)
        ]
        if (num_containers := num_containers + len(level)) > MAX_CONTAINERS:
            return f"has over {MAX_CONTAINERS} lists and objects"
        if not level:
            return ""
    return f"is nested more than {MAX_DEPTH} deep"
