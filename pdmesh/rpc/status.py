"""Carries a RequestError across gRPC, with the field at fault."""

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


async def abort(context: Context, error: RequestError) -> NoReturn:
    # Trailers are limited to a few KiB, and the message is in them twice.
    status = status_pb2.Status(code=grpc.StatusCode[error.code.value].value[0])
    status.message = str(error)[:600]
    if error.field:
        details = error_details_pb2.BadRequest()
        details.field_violations.add(field=error.field)
        status.details.add().Pack(details)
    if error.code is Code.OVERLOADED:
        status.details.add().Pack(
            error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_AFTER_S})
        )
    rich = rpc_status.to_status(status)
    await context.abort(rich.code, rich.details, tuple(rich.trailing_metadata))


def refusal(error: grpc.aio.AioRpcError) -> RequestError | None:
    """The error that the peer's `abort` sent; None if the call failed in some other way."""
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
