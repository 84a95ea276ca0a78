"""Sends responses, whole or as a stream of events."""

import asyncio
from collections.abc import Sequence

from opentelemetry.trace import Span
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Send

from pdmesh.telemetry import tracing

MAX_WRITE_BYTES = 256 << 10
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class ResponseSender:
    """Sends one response. A stream's headers wait for its first event, so errors have a status."""

    def __init__(self, http: HttpRequest, send: Send, span: Span) -> None:
        self._http = http
        self._send = send
        self._span = span
        self._headers = [(b"x-trace-id", tracing.trace_id(span).encode())]
        self.is_streaming = False
        self.held = b""
        """These events go out in one write with the next that are sent."""

    async def send_response(self, response: Response) -> None:
        response.raw_headers += self._headers
        self._span.set_attribute("http.response.status_code", response.status_code)
        await response(self._http.scope, self._http.receive, self._send)

    async def send_json(self, body: bytes) -> None:
        self._span.set_attribute("http.response.status_code", 200)
        await send_json(self._send, body, self._headers)

    async def send_events(self, events: bytes, is_last: bool = False) -> None:
        body = self.held + events
        self.held = b""
        if not self.is_streaming:
            self.is_streaming = True
            self._span.set_attribute("http.response.status_code", 200)
            headers = STREAM_HEADERS + self._headers
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_body(self._send, body, is_last)


async def send_json(send: Send, body: bytes, headers: Sequence[tuple[bytes, bytes]] = ()) -> None:
    own = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": [*own, *headers]})
    await _send_body(send, body, is_last=True)


async def _send_body(send: Send, body: bytes, is_last: bool) -> None:
    """A long body goes in parts, so that this returns only when the client has read most of it."""
    start = 0
    while len(body) - start > MAX_WRITE_BYTES:
        part = body[start : start + MAX_WRITE_BYTES]
        await send({"type": "http.response.body", "body": part, "more_body": True})
        await asyncio.sleep(0)
        start += MAX_WRITE_BYTES
    await send({"type": "http.response.body", "body": body[start:], "more_body": not is_last})
