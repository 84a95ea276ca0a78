"""Carries a RequestError across gRPC, with the field at fault."""

from collections.abc import Sequence
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from pdmesh.errors import Code, RequestError

# Streaming handlers call `context.write` and don't yield: a cancelled generator would keep its
# pages until it was collected. The generated stubs don't know that form, hence their `ignore`s.
Context = grpc.aio.ServicerContext[Any, Any]
RETRY_AFTER_S = 1
DETAILS_KEY = "grpc-status-details-bin"
MAX_MESSAGE_CHARACTERS = 600
"""Trailers are limited to a few KiB, and an error's message is in them twice."""


async def abort(
    context: Context, error: RequestError, trailers: Sequence[tuple[str, str]] = ()
) -> NoReturn:
    code_number, _ = grpc.StatusCode[error.code.value].value
    status = status_pb2.Status(code=code_number, message=str(error)[:MAX_MESSAGE_CHARACTERS])
    if error.field:
        details = error_details_pb2.BadRequest()
        details.field_violations.add(field=error.field)
        status.details.add().Pack(details)
    if error.code is Code.OVERLOADED:
        status.details.add().Pack(
            error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_AFTER_S})
        )
    rich = rpc_status.to_status(status)
    await context.abort(rich.code, rich.details, (*rich.trailing_metadata, *trailers))


def request_error_of(error: grpc.aio.AioRpcError) -> RequestError | None:
    """Returns the error that the peer's `abort` sent, or None if the call failed in another way."""
    encoded = (error.trailing_metadata() or grpc.aio.Metadata()).get(DETAILS_KEY)
    if not isinstance(encoded, bytes) or error.code().name not in {code.value for code in Code}:
        return None
    details = error_details_pb2.BadRequest()
    try:
        for packed in status_pb2.Status.FromString(encoded).details:
            packed.Unpack(details)
    except DecodeError:
        return None
    field = details.field_violations[0].field if details.field_violations else None
    return RequestError(Code(error.code().name), error.details() or "", field)
