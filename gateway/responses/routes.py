"""The routes of OpenAI's Responses API."""

from dataclasses import replace
from typing import NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.routing import Route

from ..catalog import Catalog
from ..http.client_api import HttpFailure
from ..http.reply_writer import ReplyWriter
from ..openai.routes import OpenAiApi
from ..request import Json
from . import jobs
from .replies import ResponseWriter
from .requests import OWN_NAMES, SEND_THE_CONVERSATION

FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
"""A failed response has one of a few codes. For any other status it is `server_error`."""


class ResponsesApi(OpenAiApi):
    def routes(self) -> list[Route]:
        endpoints = self._endpoints
        count = endpoints.with_body(self, jobs.count_input_tokens)
        refuse = endpoints.without_body(self, _refuse_storage)
        compact = endpoints.without_body(self, _refuse_compaction)
        any_method = ["GET", "POST", "DELETE"]
        return [
            Route("/v1/responses", endpoints.generating(self, jobs.create), methods=["POST"]),
            Route("/v1/responses/input_tokens", count, methods=["POST"]),
            Route("/v1/responses/compact", compact, methods=["POST"]),
            Route("/v1/responses/{id}", refuse, methods=any_method),
            Route("/v1/responses/{id}/{action}", refuse, methods=any_method),
            Route("/v1/conversations{rest:path}", refuse, methods=any_method),
        ]

    def error_body(self, failure: HttpFailure) -> Json:
        if failure.field in OWN_NAMES:
            field = OWN_NAMES[failure.field]
            message = failure.message.replace(f"{failure.field}:", f"{field}:", 1)
            failure = replace(failure, field=field, message=message)
        return super().error_body(failure)

    def failure_events(self, failure: HttpFailure, writer: ReplyWriter) -> bytes:
        assert isinstance(writer, ResponseWriter)
        error = self.error_body(failure)["error"]
        # The API's document has the fields in the event itself, and the openai package raises
        # only if they are under `error`.
        event = error | {"type": "error", "error": error}
        code = FAILURE_CODES.get(failure.status, "server_error")
        return writer.failure_events(event, {"code": code, "message": error["message"]})


def _refuse_storage(http: HttpRequest, catalog: Catalog) -> NoReturn:
    raise HTTPException(
        404,
        "pdmesh stores no responses or conversations. To continue one, "
        f"{SEND_THE_CONVERSATION}. To cancel one, close its connection",
    )


def _refuse_compaction(http: HttpRequest, catalog: Catalog) -> NoReturn:
    raise HTTPException(404, "pdmesh doesn't compact a conversation; shorten input in the client")
