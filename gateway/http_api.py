"""The HTTP routes."""

import asyncio
import time
from contextlib import aclosing

import orjson
from opentelemetry.trace import Span, SpanKind
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from pdmesh.errors import RequestError
from pdmesh.telemetry import tracing

from .generation import Generator
from .mesh_view import describe_workers, flush_caches
from .openai_replies import ChatReply, CompletionReply, Json, Reply, describe_error, error_body
from .openai_requests import Body, ChatBody, CompletionBody

MAX_BODY_BYTES = 8 << 20
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def _json(body: Json, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def _event(body: Json) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


class Completions:
    """An ASGI endpoint, which works on a request only for as long as its client stays."""

    def __init__(self, generator: Generator, body: type[Body], reply: type[Reply]) -> None:
        self._generator = generator
        self._body = body
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        parent = tracing.from_metadata(http.headers.items())
        with tracing.span(f"POST {scope['path']}", parent, kind=SpanKind.SERVER) as span:
            try:
                data = await _read_body(http)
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
        streaming = False

        async def stream(events: bytes, more: bool = True) -> None:
            nonlocal streaming
            if not streaming:
                streaming = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
                )
            await send({"type": "http.response.body", "body": events, "more_body": more})

        try:
            body = self._body.parse(data)
            request = body.to_request()
            reply = self._reply(body, request, self._generator)
            async with aclosing(self._generator.generate(request, span)) as pieces:
                if body.stream:
                    async for piece in pieces:
                        await stream(b"".join(map(_event, reply.chunks(piece))))
                    return await stream(b"data: [DONE]\n\n", more=False)
                response = _json(reply.whole([piece async for piece in pieces]))
        except RequestError as error:
            tracing.mark_failed(span, error)
            status, problem = describe_error(error)
            if streaming:
                return await stream(_event(problem), more=False)
            response = _json(problem, status)
        return await response(http.scope, http.receive, send)


async def _read_body(http: HttpRequest) -> bytes:
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
    return bytes(data)


def create_app(generator: Generator, bootstrap: str, grpc_address: str) -> Starlette:
    router, started = generator.router, int(time.time())

    def model_card() -> Json:
        card = {"id": generator.model_name, "object": "model", "created": started}
        return card | {"owned_by": "pdmesh", "max_model_len": router.context_length() or None}

    async def models(_: HttpRequest) -> Response:
        return _json({"object": "list", "data": [model_card()]})

    async def model(http: HttpRequest) -> Response:
        try:
            generator.check_model(http.path_params["name"])
        except RequestError as error:
            status, problem = describe_error(error)
            return _json(problem, status)
        return _json(model_card())

    async def health(_: HttpRequest) -> Response:
        return _json({"status": "ok"})

    async def ready(_: HttpRequest) -> Response:
        if reason := router.why_not_ready():
            return _json({"status": "not ready", "reason": reason}, 503)
        return _json({"status": "ready"})

    async def mesh(_: HttpRequest) -> Response:
        workers = await describe_workers(list(router.members.values()))
        addresses = {"bootstrap": bootstrap, "grpc": grpc_address}
        return _json({"model": generator.model_name, **addresses, "workers": workers})

    async def flush_cache(_: HttpRequest) -> Response:
        freed = await flush_caches(router.members.values())
        if silent := [name for name, count in freed.items() if count is None]:
            return _json(
                error_body(503, f"not flushed, for want of an answer: {', '.join(silent)}"), 503
            )
        return _json({"pages_freed": freed})

    async def on_error(http: HttpRequest, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return _json(error_body(500, "the gateway failed; its log has the cause"), 500)
        message = f"{http.method} {http.url.path}: {error.detail}"
        response = _json(error_body(error.status_code, message), error.status_code)
        response.headers.update(error.headers or {})
        return response

    completions = Completions(generator, CompletionBody, CompletionReply)
    routes = [
        Route("/v1/completions", completions, methods=["POST"]),
        Route(
            "/v1/chat/completions", Completions(generator, ChatBody, ChatReply), methods=["POST"]
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/ready", ready),
        Route("/mesh", mesh),
        Route("/flush_cache", flush_cache, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: on_error, 500: on_error})
