"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pdmesh.errors import Code, RequestError

from .doors import Doors
from .generation import Generator
from .http_basics import Bodies, failure, json_response
from .http_completions import Completions
from .mesh_view import describe_workers, flush_caches
from .openai_replies import ChatReply, CompletionReply, error_body
from .openai_requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from .request import Json

Handler = Callable[[HttpRequest], Awaitable[Response]]

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class Api:
    def __init__(self, generator: Generator, doors: Doors, grpc_address: str) -> None:
        self._generator = generator
        self._router = generator.router
        self._doors = doors
        self._grpc_address = grpc_address
        self._bodies = Bodies()
        self._started = int(time.time())

    def app(self) -> Starlette:
        shared = self._generator, self._doors, self._bodies
        client, admin, post = self._doors.check_client, self._doors.check_admin, ["POST"]
        completions = Completions(*shared, CompletionBody, CompletionReply)
        routes = [
            Route("/v1/completions", completions, methods=post),
            Route("/v1/chat/completions", Completions(*shared, ChatBody, ChatReply), methods=post),
            Route("/v1/models", _behind(client, self._models)),
            Route("/v1/models/{name:path}", _behind(client, self._model)),
            Route("/tokenize", _behind(client, self._tokenize), methods=post),
            Route("/detokenize", _behind(client, self._detokenize), methods=post),
            Route("/health", self._health),
            Route("/ready", self._ready),
            Route("/mesh", _behind(admin, self._mesh)),
            Route("/requests", _behind(admin, self._requests)),
            Route("/metrics", _behind(admin, self._metrics)),
            Route("/flush_cache", _behind(admin, self._flush_cache), methods=post),
            *(Route(path, _page_file(*file)) for path, file in PAGE_FILES.items()),
        ]
        kinds = [RequestError, HTTPException, ClientDisconnect, 500]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, self._on_error))

    def _model_card(self) -> Json:
        card = {"id": self._generator.model_name, "object": "model", "created": self._started}
        return card | {"owned_by": "pdmesh", "max_model_len": self._router.context_length() or None}

    async def _models(self, _: HttpRequest) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def _model(self, http: HttpRequest) -> Response:
        self._generator.check_model(http.path_params["name"])
        return json_response(self._model_card())

    async def _tokenize(self, http: HttpRequest) -> Response:
        data = await self._bodies.read(http)
        with self._generator.admission.admitted(1):
            body = TokenizeBody.parse(data)
            self._generator.check_model(body.model)
            ids = await self._generator.prompts.tokenize(*body.to_prompt(), body.add_special_tokens)
        context = self._router.context_length() or None
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": context})

    async def _detokenize(self, http: HttpRequest) -> Response:
        data = await self._bodies.read(http)
        with self._generator.admission.admitted(1):
            body = DetokenizeBody.parse(data)
            self._generator.check_model(body.model)
            text = await self._generator.prompts.detokenize(body.tokens, "tokens")
        return json_response({"prompt": text})

    async def _health(self, _: HttpRequest) -> Response:
        return json_response({"status": "ok"})

    async def _ready(self, _: HttpRequest) -> Response:
        if reason := self._generator.admission.why_not_ready():
            return json_response({"status": "not ready", "reason": reason}, 503)
        return json_response({"status": "ready"})

    async def _mesh(self, _: HttpRequest) -> Response:
        settings = self._generator.settings
        workers = await describe_workers(self._router.members.values())
        addresses = {"bootstrap": settings.bootstrap, "grpc": self._grpc_address}
        return json_response({"model": settings.model_name, **addresses, "workers": workers})

    async def _requests(self, _: HttpRequest) -> Response:
        return json_response({"requests": [t.describe() for t in self._generator.timelines.recent]})

    async def _metrics(self, _: HttpRequest) -> Response:
        workers, admission = (
            await describe_workers(self._router.members.values()),
            self._generator.admission,
        )
        is_ready = admission.why_not_ready() is None
        text = self._generator.metrics.render(workers, admission.num_answers, is_ready)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _flush_cache(self, _: HttpRequest) -> Response:
        freed = await flush_caches(self._router.members.values())
        if silent := [name for name, count in freed.items() if count is None]:
            reason = f"not flushed, for want of an answer: {', '.join(silent)}"
            raise RequestError(Code.UNAVAILABLE, reason)
        return json_response({"pages_freed": freed})

    async def _on_error(self, http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, RequestError):
            self._generator.metrics.errors.labels(error.code.name.lower()).inc()
            return failure(error)
        if isinstance(error, ClientDisconnect):
            return Response(status_code=400)
        if not isinstance(error, HTTPException):
            return json_response(error_body(500, "the gateway failed; its log has the cause"), 500)
        message = f"{http.method} {http.scope['path'][:100]}: {error.detail}"
        response = json_response(error_body(error.status_code, message), error.status_code)
        response.headers.update(error.headers or {})
        return response


def _behind(check: Callable[[str | None], None], handler: Handler) -> Handler:
    async def checked(http: HttpRequest) -> Response:
        check(http.headers.get("authorization"))
        return await handler(http)

    return checked


def _page_file(name: str, media_type: str) -> Handler:
    """These hold no data, so they need no key."""
    content = (files(__package__) / "page" / name).read_bytes()

    async def serve(_: HttpRequest) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)

    return serve
