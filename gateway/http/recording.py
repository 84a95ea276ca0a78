"""Records each client's HTTP request in the access log, and gives its response the request's id."""

from collections.abc import Awaitable, Callable, Collection, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdmesh.config.values import join_address

from ..limits import MAX_QUOTED_CHARACTERS
from ..telemetry.access_log import AccessLog
from ..telemetry.request_records import REQUEST_ID_HEADER, RequestRecord

RECORD_KEY = "pdmesh.record"
CLIENT_LEFT_STATUS = 499
"""As in nginx's log, this stands for a client that left before it was sent a status."""


def with_access_log(
    app: ASGIApp,
    access_log: AccessLog,
    unlogged_paths: Collection[str],
    id_headers: Callable[[Scope], Sequence[str]],
) -> ASGIApp:
    """`id_headers` names the headers that carry the id, once the request has been routed."""

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in unlogged_paths:
            await app(scope, receive, send)
            return
        client = join_address(*scope["client"]) if scope.get("client") else ""
        record = RequestRecord(_route(scope), client, Headers(scope=scope).get(REQUEST_ID_HEADER))
        scope[RECORD_KEY] = record

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status = record.status or message["status"]
                added = [(name.encode(), record.id.encode()) for name in id_headers(scope)]
                message = {**message, "headers": [*message["headers"], *added]}
            return send(message)

        with access_log.recording(record):
            try:
                await app(scope, receive, send_with_id)
            finally:
                record.route = _route(scope)
                if record.status is None:
                    on_client_left(record)

    return dispatch


def record_of(scope: Scope) -> RequestRecord:
    """A request that isn't logged gets a record that nothing reads."""
    record: RequestRecord = scope.get(RECORD_KEY) or RequestRecord("", "", None)
    return record


def on_client_left(record: RequestRecord) -> None:
    record.status = CLIENT_LEFT_STATUS
    record.on_cancel()


def _route(scope: Scope) -> str:
    """A routed request goes by its route's pattern, which has none of the client's text."""
    path = scope["route"].path_format if "route" in scope else scope["path"]
    return f"{scope['method']} {path[:MAX_QUOTED_CHARACTERS]}"
