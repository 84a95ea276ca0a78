"""What a client API, such as OpenAI's, must supply to be served over HTTP.

An API only translates: from its bodies to a `Request`, and from outputs and errors to its own
shapes, for which it also has a `ReplyWriter`. `Endpoints` does the rest, so auth, admission,
tracing and failover come with every API.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pdmesh.errors import Code, RequestError
from pdmesh.rpc.status import RETRY_AFTER_S

from ..request import Json
from ..telemetry.request_records import REQUEST_ID_HEADER
from .bodies import json_response
from .reply_writer import ReplyWriter

if TYPE_CHECKING:
    from .endpoints import Endpoints

STATUSES = {
    Code.INVALID: 400,
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.OVERLOADED: 429,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
    Code.ABORTED: 503,
}
RETRYABLE_STATUSES = (429, 503)


@dataclass(frozen=True)
class HttpFailure:
    """An error, before an API has given it a shape."""

    status: int
    message: str
    field: str | None = None
    code: Code | None = None
    """This is None unless the failure is a `RequestError`."""

    @classmethod
    def of(cls, error: RequestError) -> Self:
        return cls(STATUSES[error.code], str(error), error.field, error.code)


class ClientApi(ABC):
    request_id_headers: tuple[str, ...] = (REQUEST_ID_HEADER,)
    """Every response has the request's id in these headers."""

    def __init__(self, endpoints: "Endpoints") -> None:
        self._endpoints = endpoints

    @abstractmethod
    def routes(self) -> list[Route]: ...

    @abstractmethod
    def error_body(self, failure: HttpFailure) -> Json: ...

    @abstractmethod
    def error_event(self, failure: HttpFailure) -> bytes:
        """Returns the event that ends a stream that has failed."""

    def failure_events(self, failure: HttpFailure, writer: ReplyWriter) -> bytes:
        """An API overrides this if the end of a failed stream depends on its earlier events."""
        return self.error_event(failure)

    def authorization(self, http: HttpRequest) -> str | None:
        """Returns the client's key as `Bearer KEY`. An API with its own header overrides this."""
        return http.headers.get("authorization")

    def error_response(self, failure: HttpFailure) -> Response:
        response = json_response(self.error_body(failure), failure.status)
        if failure.status in RETRYABLE_STATUSES:
            response.headers["Retry-After"] = str(RETRY_AFTER_S)
        if failure.code is Code.UNAUTHENTICATED:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
