"""Makes a client API's endpoints, with the auth, admission, tracing and streaming of them all."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry.trace import Span
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from pdmesh.errors import RequestError
from pdmesh.telemetry import tracing

from ..admission import Admission
from ..auth import GatewayAuth
from ..pipeline import Backlog, Generate
from ..request import Json
from ..telemetry.metrics import Metrics
from .bodies import BodyReader, Handler, json_response
from .client_api import ClientApi, HttpFailure, ReplyWriter

ParseBody = Callable[[bytes], ReplyWriter]

MAX_HELD_BYTES = 8192
"""A stream that is behind gathers about this much of its events into one write."""
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Endpoints:
    """Every endpoint that this makes needs a client's API key, if the gateway has any."""

    def __init__(
        self, auth: GatewayAuth, admission: Admission, generate: Generate, metrics: Metrics
    ) -> None:
        self._auth = auth
        self._admission = admission
        self._generate = generate
        self._metrics = metrics
        self._bodies = BodyReader()

    def without_body(self, api: ClientApi, respond: Callable[[HttpRequest], Json]) -> Handler:
        async def endpoint(http: HttpRequest) -> Response:
            self._auth.check_client(api.authorization(http))
            return json_response(respond(http))

        return endpoint

    def with_body(self, api: ClientApi, respond: Callable[[bytes], Awaitable[Json]]) -> Handler:
        """Makes an endpoint whose work, such as tokenizing, is admitted like one answer."""

        async def endpoint(http: HttpRequest) -> Response:
            self._auth.check_client(api.authorization(http))
            data = await self._bodies.read(http)
            with self._admission.admitted():
                return json_response(await respond(data))

        return endpoint

    def generating(self, api: ClientApi, parse: ParseBody) -> ASGIApp:
        """Makes an endpoint that generates, for only as long as its client stays connected."""

        async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
            http = HttpRequest(scope, receive)
            tenant = self._auth.check_client(api.authorization(http))
            self._admission.check()
            path = scope["path"]
            attributes = {
                "http.request.method": "POST",
                "http.route": path,
                "url.path": path,
                "url.scheme": scope["scheme"],
            }
            with tracing.server_span(f"POST {path}", http.headers.items(), attributes) as span:
                try:
                    data = await self._bodies.read(http)
                except ClientDisconnect:
                    return
                sender = _ResponseSender(http, send, span)
                reply = self._reply(api, parse, data, tenant, sender, span)
                await _while_connected(reply, receive)

        return _RawEndpoint(endpoint)

    async def _reply(
        self,
        api: ClientApi,
        parse: ParseBody,
        data: bytes,
        tenant: str,
        sender: "_ResponseSender",
        span: Span,
    ) -> None:
        try:
            writer = parse(data)
            writer.request = replace(writer.request, tenant=tenant)
            sender.add_header(b"x-request-id", writer.request.id)
            if writer.is_streamed:
                await self._stream(writer, sender, span)
                return
            async with aclosing(self._generate(writer.request, span, None)) as outputs:
                response = json_response(writer.whole([output async for output in outputs]))
        except RequestError as error:
            tracing.mark_failed(span, error)
            self._metrics.count_error(error)
            failure = HttpFailure.of(error)
            if sender.is_streaming:
                await sender.send_events(api.error_event(failure), is_last=True)
                return
            response = api.error_response(failure)
        await sender.send_response(response)

    async def _stream(self, writer: ReplyWriter, sender: "_ResponseSender", span: Span) -> None:
        backlog = Backlog()
        async with aclosing(self._generate(writer.request, span, backlog)) as outputs:
            async for output in outputs:
                events = writer.events(output)
                if sender.is_streaming and backlog.has_next and len(sender.held) < MAX_HELD_BYTES:
                    sender.held += events
                else:
                    await sender.send_events(events)
        await sender.send_events(writer.closing_events(), is_last=True)


@dataclass(frozen=True)
class _RawEndpoint:
    """Starlette gives a function a parsed request, and gives an object the raw ASGI call."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


class _ResponseSender:
    """Sends one response. A stream's headers wait for its first event, so errors have a status."""

    def __init__(self, http: HttpRequest, send: Send, span: Span) -> None:
        self._http = http
        self._send = send
        self._span = span
        self._headers = [(b"x-trace-id", tracing.trace_id(span).encode())]
        self.is_streaming = False
        self.held = b""
        """These events go out in one write with the next that are sent."""

    def add_header(self, name: bytes, value: str) -> None:
        self._headers.append((name, value.encode()))

    async def send_response(self, response: Response) -> None:
        response.raw_headers += self._headers
        self._span.set_attribute("http.response.status_code", response.status_code)
        await response(self._http.scope, self._http.receive, self._send)

    async def send_events(self, events: bytes, is_last: bool = False) -> None:
        body = self.held + events
        self.held = b""
        if not self.is_streaming:
            self.is_streaming = True
            self._span.set_attribute("http.response.status_code", 200)
            headers = STREAM_HEADERS + self._headers
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancels the work if the client disconnects, which is all that can follow its body."""
    working = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        working.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()
