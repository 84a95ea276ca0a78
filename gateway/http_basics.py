"""What the HTTP routes share: reading a body, and writing JSON or an error."""

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pdmesh.errors import Code, RequestError
from pdmesh.rpc.status import RETRY_AFTER_S

from .limits import MAX_BODY_BYTES, MAX_BUFFERED_BYTES
from .openai_replies import describe_error
from .request import Json


def json_response(body: Json, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def failure(error: RequestError) -> Response:
    status, problem = describe_error(error)
    response = json_response(problem, status)
    if status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_S)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


class Bodies:
    """Reads request bodies, within a limit on each and on all that are arriving."""

    def __init__(self) -> None:
        self._buffered = 0

    async def read(self, http: HttpRequest) -> bytes:
        _check_size(int(http.headers.get("content-length", 0)))
        data = bytearray()
        try:
            async for part in http.stream():
                data += part
                self._buffered += len(part)
                _check_size(len(data))
                if self._buffered > MAX_BUFFERED_BYTES and len(data) > len(part) > 0:
                    raise RequestError(Code.OVERLOADED, "too many large requests are arriving")
            return bytes(data)
        finally:
            self._buffered -= len(data)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
