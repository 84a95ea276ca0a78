"""The client's errors, and how gRPC's status codes map to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from pdmesh.rpc.status import DETAILS_KEY


class PdmeshError(Exception):
    """A call failed. This class itself stands for a fault in the gateway."""

    field: str | None = None
    """The name of the invalid parameter, if the gateway gave one."""
    retry_after_s: float | None = None


class InvalidRequestError(PdmeshError):
    """The request is invalid, so sending it again won't help."""


class AuthenticationError(PdmeshError):
    """The API key is missing or wrong."""


class NotFoundError(PdmeshError):
    """The gateway serves another model."""


class OverloadedError(PdmeshError):
    """The queues are full. Try again after `retry_after_s`."""


class UnavailableError(PdmeshError):
    """The gateway can't be reached, or has no worker left for the request."""


class DeadlineExceededError(PdmeshError, TimeoutError):
    """The call took longer than `timeout_s`."""


class CallCancelledError(PdmeshError):
    """The stream was read after `cancel`."""


ERRORS_BY_CODE: dict[grpc.StatusCode, type[PdmeshError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.ABORTED: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
    grpc.StatusCode.CANCELLED: CallCancelledError,
}


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _typed(error) from None


def _typed(call: Any) -> PdmeshError:
    metadata = call.trailing_metadata() or ()
    encoded = next((value for key, value in metadata if key == DETAILS_KEY), b"")
    bad_request = error_details_pb2.BadRequest()
    retry = error_details_pb2.RetryInfo()
    for packed in status_pb2.Status.FromString(encoded).details:
        packed.Unpack(bad_request)
        packed.Unpack(retry)
    kind = ERRORS_BY_CODE.get(call.code(), PdmeshError)
    if kind is OverloadedError and not retry.HasField("retry_delay"):
        kind = InvalidRequestError  # gRPC uses the same code for a message that is too large.
    error = kind(call.details())
    error.field = next((violation.field for violation in bad_request.field_violations), None)
    error.retry_after_s = retry.retry_delay.ToMilliseconds() / 1000 or None
    return error
