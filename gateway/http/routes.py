"""Gathers all HTTP routes and the status page into one app, and turns exceptions into replies."""

from collections.abc import Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from itertools import chain
from pathlib import PurePath

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Scope

from pdmesh.errors import RequestError

from ..limits import MAX_QUOTED_CHARACTERS
from ..telemetry.access_log import AccessLog
from ..telemetry.metrics import Metrics
from .bodies import Handler
from .client_api import ClientApi, HttpFailure
from .cors import parse_origins, with_cors
from .recording import on_client_left, record_of, with_access_log

PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def http_app(
    apis: Sequence[ClientApi],
    admin_routes: list[Route],
    metrics: Metrics,
    access_log: AccessLog,
    cors_origins: str | None = None,
) -> ASGIApp:
    """An error has the shape of the API whose route it came from, or else that of the first API."""
    # A later API may take some of the requests for a path that an earlier one has.
    api_routes = [(route, api) for api in reversed(apis) for route in api.routes()]

    def api_for(scope: Scope) -> ClientApi | None:
        """An unknown path below one of an API's routes also belongs to that API."""
        matching = (api for route, api in api_routes if route.matches(scope)[0] is not Match.NONE)
        above = (api for route, api in api_routes if scope["path"].startswith(f"{route.path}/"))
        return next(chain(matching, above), None)

    def is_for_clients(scope: Scope) -> bool:
        return scope["path"].startswith("/v1/") or api_for(scope) is not None

    def id_headers(scope: Scope) -> Sequence[str]:
        return (api_for(scope) or apis[0]).request_id_headers

    async def on_error(http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, RequestError):
            metrics.count_error(error)
        return _error_response(api_for(http.scope) or apis[0], http, error)

    operator_routes = admin_routes + _page_routes()
    routes = [route for route, _ in api_routes] + operator_routes
    handled = [RequestError, HTTPException, ClientDisconnect, Exception]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, on_error))
    logged = with_access_log(app, access_log, {route.path for route in operator_routes}, id_headers)
    return with_cors(logged, parse_origins(cors_origins), is_for_clients)


def _error_response(api: ClientApi, http: HttpRequest, error: Exception) -> Response:
    record = record_of(http.scope)
    if isinstance(error, RequestError):
        record.on_error(error)
        return api.error_response(HttpFailure.of(error))
    if isinstance(error, ClientDisconnect):
        on_client_left(record)
        return Response(status_code=400)
    if isinstance(error, HTTPException):
        record.on_failure("not_found" if error.status_code == 404 else "invalid", error.detail)
        path = http.scope["path"][:MAX_QUOTED_CHARACTERS]
        message = f"{http.method} {path}: {error.detail}"
        response = api.error_response(HttpFailure(error.status_code, message))
        response.headers.update(error.headers or {})
        return response
    reason = "the gateway failed; its log has the cause"
    record.on_failure("internal", reason)
    return api.error_response(HttpFailure(500, reason))


def _page_routes() -> list[Route]:
    """The page's files hold no data, so they need no key."""
    folder = files(__package__) / "page"
    routes = [Route(f"/page/{file.name}", _page_file(file)) for file in folder.iterdir()]
    return [Route("/", _page_file(folder / "index.html")), *routes]


def _page_file(file: Traversable) -> Handler:
    content = file.read_bytes()
    media_type = MEDIA_TYPES.get(PurePath(file.name).suffix)

    async def serve(_: HttpRequest) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)

    return serve
