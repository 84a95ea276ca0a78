"""Reads and validates request bodies, and writes JSON and server-sent events."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import orjson
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pdmesh.errors import invalid

from ..limits import MAX_BODY_BYTES, MAX_QUOTED_CHARACTERS
from ..request import Json

Handler = Callable[[HttpRequest], Awaitable[Response]]
Schema = TypeVar("Schema", bound=BaseModel)

UNSUPPORTED = "this parameter is not supported"


def json_response(body: Json, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def data_event(body: Json) -> bytes:
    """Encodes a server-sent event that has no name."""
    return b"data: " + orjson.dumps(body) + b"\n\n"


def named_event(body: Json) -> bytes:
    """Encodes a server-sent event whose name is its body's `type`."""
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), orjson.dumps(body))


def validate(schema: type[Schema], body: Json, path: str = "") -> Schema:
    """Turns the first validation problem into an error that names its field, as in `a[0].b`.

    If `body` is only a part of the request's body, `path` says which.
    """
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]]
    field = "".join([path, *steps]).removeprefix(".")[:MAX_QUOTED_CHARACTERS]
    if problem["type"] == "extra_forbidden":
        raise invalid(field, UNSUPPORTED)
    reason = problem["msg"].removeprefix("Value error, ")
    raise invalid(field, reason[0].lower() + reason[1:])


async def read_body(http: HttpRequest, hold: Callable[[int, int], None]) -> bytearray:
    """`hold` is told the bytes so far and the bytes expected, and raises if there is no room."""
    expected_bytes = int(http.headers.get("content-length", 0))
    _check_size(expected_bytes)
    data = bytearray()
    async for part in http.stream():
        _check_size(len(data) + len(part))
        hold(len(data) + len(part), expected_bytes)
        data += part
    return data


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
