"""The two routes that generate."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass

import orjson
from opentelemetry.trace import Span
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from pdmesh.errors import RequestError
from pdmesh.telemetry import tracing

from .doors import Doors
from .generation import Backlog, Generator
from .http_basics import Bodies, failure, json_response
from .openai_replies import Reply, describe_error
from .openai_requests import GenerateBody
from .request import Json

MOST_HELD_BYTES = 8192
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def _event(body: Json) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


@dataclass(frozen=True)
class Completions:
    """An ASGI endpoint, which works on a request only for as long as its client stays."""

    generator: Generator
    doors: Doors
    bodies: Bodies
    body: type[GenerateBody]
    reply: type[Reply]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, path = HttpRequest(scope, receive), scope["path"]
        self.doors.check_client(http.headers.get("authorization"))
        self.generator.admission.check()
        attributes = {"http.request.method": "POST", "http.route": path, "url.path": path}
        attributes["url.scheme"] = scope["scheme"]
        with tracing.server_span(f"POST {path}", http.headers.items(), attributes) as span:
            try:
                data = await self.bodies.read(http)
            except ClientDisconnect:
                return
            answer = asyncio.ensure_future(self._answer(data, http, send, span))
            gone = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
            try:
                await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                gone.cancel()
                answer.cancel()
                await asyncio.wait([answer])
            if not answer.cancelled():
                answer.result()

    async def _answer(self, data: bytes, http: HttpRequest, send: Send, span: Span) -> None:
        """A stream's headers wait for its first token, so that earlier errors have a status."""
        streaming, names = False, [(b"x-trace-id", tracing.trace_id(span).encode())]

        backlog, held = Backlog(), b""

        async def stream(events: bytes, more: bool = True) -> None:
            nonlocal streaming, held
            events, held = held + events, b""
            if not streaming:
                streaming, headers = True, STREAM_HEADERS + names
                span.set_attribute("http.response.status_code", 200)
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": events, "more_body": more})

        try:
            body = self.body.parse(data)
            request = body.to_request()
            names.append((b"x-request-id", request.id.encode()))
            reply = self.reply(body, request, self.generator)
            async with aclosing(self.generator.generate(request, span, backlog)) as pieces:
                if body.stream:
                    async for piece in pieces:
                        event = b"".join(map(_event, reply.chunks(piece)))
                        if streaming and backlog.has_next and len(held) < MOST_HELD_BYTES:
                            held += event
                        else:
                            await stream(event)
                    end = b"".join(map(_event, reply.last_chunks())) + b"data: [DONE]\n\n"
                    return await stream(end, more=False)
                response = json_response(reply.whole([piece async for piece in pieces]))
        except RequestError as error:
            tracing.mark_failed(span, error)
            self.generator.metrics.errors.labels(error.code.name.lower()).inc()
            if streaming:
                return await stream(_event(describe_error(error)[1]), more=False)
            response = failure(error)
        response.raw_headers += names
        span.set_attribute("http.response.status_code", response.status_code)
        return await response(http.scope, http.receive, send)
