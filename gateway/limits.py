"""How large a request may be. Each limit is checked before the work that it bounds."""

from collections.abc import Collection
from typing import Any

import orjson

from pdmesh.errors import Code, RequestError, invalid

MAX_HEADER_BYTES = 64 << 10
MAX_BODY_BYTES = 8 << 20
SMALL_BODY_BYTES = 64 << 10
"""A body up to this size never waits for a larger one, and is never refused because of one."""
MAX_BUFFERED_BYTES = 32 * MAX_BODY_BYTES
"""This bounds all the bodies that are arriving or waiting to be parsed, together."""
MAX_ANSWER_BYTES = 512 << 20
ANSWER_BYTES_PER_PLACE = 512 << 10
"""Admitted requests together may hold `MAX_ANSWER_BYTES` or, if it is more, this for each place."""
MAX_DEPTH = 64
MAX_CONTAINERS = 1 << 16
MAX_KEYS = 1 << 16
MAX_VALUES = 1 << 21
MAX_TEXT_CHARACTERS = 1 << 20
MAX_CHARACTERS_PER_TOKEN = 16
"""One text may have `MAX_TEXT_CHARACTERS` or, if it is more, this for each token of the context."""
MAX_BATCH_CHARACTERS = 2 << 20
MAX_TEXT_TOKENS = 1 << 18
"""A text to tokenize, or to detokenize, may have this many tokens, or two contexts."""
MAX_BATCH_TOKENS = 1 << 19
MAX_TEMPLATE_STEPS = 1 << 18
MAX_CHOICE_TOKENS = 1 << 24
"""This bounds a request's prompt tokens times `n`."""
MAX_REPLY_LOGPROBS = 1 << 21
MAX_STOP_STRINGS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_TOKENS = 1024
MAX_SALT_CHARACTERS = 256
MAX_N = 128
MAX_CHOICES = 512
MAX_TOOLS = 128
PRIORITY_BOUND = 2**63
MAX_QUOTED_CHARACTERS = 100
"""An error quotes at most this much of what the client sent."""


Data = bytes | bytearray
"""A request's body, or its serialized message."""


def context_overflow(field: str, reason: str, context_length: int) -> RequestError:
    """Client libraries know this error by its phrases, some by OpenAI's and some by Anthropic's."""
    return invalid(
        field,
        f"{reason}. This model's maximum context length is {context_length} tokens, so the prompt "
        "is too long (context_length_exceeded)",
    )


def load_object(text: Data | str, field: str | None = None) -> dict[str, Any]:
    """Parses the JSON object in a body or, if `field` is given, in that field of a body."""
    try:
        value = orjson.loads(text)
        fault = _why_too_large(value) if isinstance(value, dict) else "is not a JSON object"
    except orjson.JSONDecodeError as error:
        fault = f"is not JSON: {error}"
    if not fault:
        return dict(value)
    if field:
        raise invalid(field, f"its text {fault}")
    raise RequestError(Code.INVALID, f"the body {fault}")


def _why_too_large(body: dict[str, Any]) -> str | None:
    """Says so if the body is too deep, or has too many parts to validate quickly."""
    containers: list[Any] = [body]
    num_containers = 0
    num_values = 0
    num_keys = 0
    for _ in range(MAX_DEPTH):
        contents = [each.values() if isinstance(each, dict) else each for each in containers]
        num_values += sum(map(len, contents))
        if num_values > MAX_VALUES:
            return f"has over {MAX_VALUES} values"
        num_keys += sum(len(each) for each in containers if isinstance(each, dict))
        if num_keys > MAX_KEYS:
            return f"has over {MAX_KEYS} keys"
        containers = _containers_in(contents)
        num_containers += len(containers)
        if num_containers > MAX_CONTAINERS:
            return f"has over {MAX_CONTAINERS} lists and objects"
        if not containers:
            return None
    return f"is nested more than {MAX_DEPTH} deep"


def _containers_in(contents: list[Collection[Any]]) -> list[Any]:
    containers: list[Any] = []
    for values in contents:
        # This test passes over a long list of token ids without a loop in Python.
        if not {dict, list}.isdisjoint(map(type, values)):
            containers += [value for value in values if isinstance(value, dict | list)]
    return containers
