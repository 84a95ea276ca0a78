"""The HTTP routes that change a mesh. They take and return the fields of admin.proto."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal, TypeVar

import orjson
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pdmesh.errors import Code, RequestError
from pdmesh.membership.records import ROLES_BY_NAME
from pdmesh.v1 import admin_pb2 as pb

from ..auth import GatewayAuth
from ..control.operations import Operations
from ..control.scaling import MAX_WORKERS
from .bodies import json_response, read_body, validate

MAX_BODY_BYTES = 1 << 16

WorkerCount = Annotated[int, Field(ge=0, le=MAX_WORKERS)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _ScaleBody(_Body):
    prefill: WorkerCount | None = None
    decode: WorkerCount | None = None
    model: str | None = None


class _DrainBody(_Body):
    worker: str


class _SwitchBody(_DrainBody):
    role: Literal["prefill", "decode"]


Body = TypeVar("Body", bound=_Body)


def control_routes(auth: GatewayAuth, operations: Operations) -> list[Route]:
    def route(path: str, schema: type[Body], change: Callable[[Body], Awaitable[Message]]) -> Route:
        async def handle(http: HttpRequest) -> Response:
            auth.check_operator(http.headers.get("authorization"), "origin" in http.headers)
            reply = await change(validate(schema, await _read_object(http)))
            return json_response(MessageToDict(reply, always_print_fields_with_no_presence=True))

        return Route(path, handle, methods=["POST"])

    def scale(body: _ScaleBody) -> Awaitable[Message]:
        return operations.scale(pb.ScaleRequest(**body.model_dump()))

    def switch(body: _SwitchBody) -> Awaitable[Message]:
        role = ROLES_BY_NAME[body.role]
        return operations.switch(pb.SwitchWorkerRequest(worker=body.worker, role=role))

    def drain(body: _DrainBody) -> Awaitable[Message]:
        return operations.drain(pb.DrainWorkerRequest(worker=body.worker))

    return [
        route("/scale", _ScaleBody, scale),
        route("/switch", _SwitchBody, switch),
        route("/drain", _DrainBody, drain),
        route("/down", _Body, lambda _: operations.down(pb.DownRequest())),
    ]


async def _read_object(http: HttpRequest) -> dict[str, object]:
    def check_size(num_bytes: int, _: int) -> None:
        if num_bytes > MAX_BODY_BYTES:
            raise RequestError(Code.INVALID, f"the body is over {MAX_BODY_BYTES} bytes")

    try:
        body = orjson.loads(await read_body(http, check_size) or b"{}")
    except ValueError as error:
        raise RequestError(Code.INVALID, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(Code.INVALID, "the body must be a JSON object")
    return body
