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

from pdmesh.errors import Code, RequestError
from pdmesh.rpc.status import RETRY_AFTER_S
from pdmesh.telemetry import tracing

from .doors import Doors
from .generation import Generator
from .limits import MAX_BODY_BYTES, MAX_BUFFERED_BYTES
from .mesh_view import describe_workers, flush_caches
from .openai_replies import ChatReply, CompletionReply, Json, Reply, describe_error, error_body
from .openai_requests import Body, ChatBody, CompletionBody

STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def _json(body: Json, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


def _failure(error: RequestError) -> Response:
    status, problem = describe_error(error)
    response = _json(problem, status)
    if status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_AFTER_S)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _event(body: Json) -> bytes:
    return b"data: " + orjson.dumps(body) + b"\n\n"


class Bodies:
    """Reads request bodies, within a limit on each and on all that are arriving."""

    def __init__(self) -> None:
        self._buffered = 0

    async def read(self, http: HttpRequest) -> bytes:
        too_large = HTTPException(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
        if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        data = bytearray()
        try:
            async for part in http.stream():
                data += part
                self._buffered += len(part)
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
                if self._buffered > MAX_BUFFERED_BYTES and len(data) > len(part) > 0:
                    raise RequestError(Code.OVERLOADED, "too many large requests are arriving")
            return bytes(data)
        finally:
            self._buffered -= len(data)


class Completions:
    """An ASGI endpoint, which works on a request only for as long as its client stays."""

    def __init__(
        self,
        generator: Generator,
        doors: Doors,
        bodies: Bodies,
        body: type[Body],
        reply: type[Reply],
    ) -> None:
        self._generator = generator
        self._doors = doors
        self._bodies = bodies
        self._body = body
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        self._doors.check_client(http.headers.get("authorization"))
        self._generator.admission.check()
        parent = tracing.from_metadata(http.headers.items())
        with tracing.span(f"POST {scope['path']}", parent, kind=SpanKind.SERVER) as span:
            try:
                data = await self._bodies.read(http)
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
            if streaming:
                return await stream(_event(describe_error(error)[1]), more=False)
            response = _failure(error)
        return await response(http.scope, http.receive, send)


def create_app(generator: Generator, doors: Doors, grpc_address: str) -> Starlette:
    router, started = generator.router, int(time.time())

    def model_card() -> Json:
        card = {"id": generator.model_name, "object": "model", "created": started}
        return card | {"owned_by": "pdmesh", "max_model_len": router.context_length() or None}

    async def models(http: HttpRequest) -> Response:
        doors.check_client(http.headers.get("authorization"))
        return _json({"object": "list", "data": [model_card()]})

    async def model(http: HttpRequest) -> Response:
        doors.check_client(http.headers.get("authorization"))
        generator.check_model(http.path_params["name"])
        return _json(model_card())

    async def health(_: HttpRequest) -> Response:
        return _json({"status": "ok"})

    async def ready(_: HttpRequest) -> Response:
        if reason := generator.admission.why_not_ready():
            return _json({"status": "not ready", "reason": reason}, 503)
        return _json({"status": "ready"})

    async def mesh(http: HttpRequest) -> Response:
        doors.check_admin(http.headers.get("authorization"))
        workers = await describe_workers(list(router.members.values()))
        addresses = {"bootstrap": generator.settings.bootstrap, "grpc": grpc_address}
        return _json({"model": generator.model_name, **addresses, "workers": workers})

    async def flush_cache(http: HttpRequest) -> Response:
        doors.check_admin(http.headers.get("authorization"))
        freed = await flush_caches(router.members.values())
        if silent := [name for name, count in freed.items() if count is None]:
            return _json(
                error_body(503, f"not flushed, for want of an answer: {', '.join(silent)}"), 503
            )
        return _json({"pages_freed": freed})

    async def on_error(http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, RequestError):
            return _failure(error)
        if not isinstance(error, HTTPException):
            return _json(error_body(500, "the gateway failed; its log has the cause"), 500)
        message = f"{http.method} {http.url.path}: {error.detail}"
        response = _json(error_body(error.status_code, message), error.status_code)
        response.headers.update(error.headers or {})
        return response

    bodies = Bodies()
    completions = Completions(generator, doors, bodies, CompletionBody, CompletionReply)
    chat = Completions(generator, doors, bodies, ChatBody, ChatReply)
    routes = [
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/ready", ready),
        Route("/mesh", mesh),
        Route("/flush_cache", flush_cache, methods=["POST"]),
    ]
    return Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys([RequestError, HTTPException, 500], on_error),
    )
