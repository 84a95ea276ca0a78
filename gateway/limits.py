"""How large a request may be. Each limit is checked before the work that it bounds."""

from typing import Any

from pdmesh.errors import Code, RequestError

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_BYTES = 8 << 20
MAX_BUFFERED_BYTES = 32 * MAX_BODY_BYTES
"""Of all the bodies that are still arriving."""
MAX_DEPTH = 64
MAX_CONTAINERS = 1 << 16
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_SALT_CHARACTERS = 256
MAX_VALUES = 1 << 21


def check_shape(body: dict[str, Any]) -> None:
    """Refuses JSON that is too deep, or has too many parts to validate quickly."""
    level: list[Any] = [body]
    num_containers = num_values = 0
    for _ in range(MAX_DEPTH):
        members = [x.values() if isinstance(x, dict) else x for x in level]
        num_values += sum(map(len, members))
        if num_values > MAX_VALUES:
            raise RequestError(Code.INVALID, f"the body has over {MAX_VALUES} values")
        level = [
            value
            for values in members
            if not {dict, list}.isdisjoint(map(type, values))
            for value in values
            if isinstance(value, dict | list)
        ]
        if (num_containers := num_containers + len(level)) > MAX_CONTAINERS:
            raise RequestError(
                Code.INVALID, f"the body has over {MAX_CONTAINERS} lists and objects"
            )
        if not level:
            return
    raise RequestError(Code.INVALID, f"the body is nested more than {MAX_DEPTH} deep")
