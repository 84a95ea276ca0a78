"""The routes of OpenAI's API, with vLLM's `/tokenize` and `/detokenize`, which share its bodies."""

import time

from starlette.requests import Request as HttpRequest
from starlette.routing import Route

from pdmesh.errors import Code

from ..catalog import Catalog
from ..http.bodies import data_event
from ..http.client_api import ClientApi, HttpFailure
from ..http.endpoints import Endpoints
from ..preprocessor import Preprocessor
from ..request import Json
from . import jobs

ERROR_CODES = {Code.NOT_FOUND: "model_not_found", Code.UNAUTHENTICATED: "invalid_api_key"}
"""OpenAI has its own names for these. Any other code goes by its name in lower case."""


class OpenAiApi(ClientApi):
    def __init__(self, endpoints: Endpoints) -> None:
        super().__init__(endpoints)
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        endpoints = self._endpoints
        post = ["POST"]
        return [
            Route("/v1/completions", endpoints.generating(self, jobs.completion), methods=post),
            Route("/v1/chat/completions", endpoints.generating(self, jobs.chat), methods=post),
            Route("/v1/models", endpoints.without_body(self, self._list_models)),
            Route("/v1/models/{name:path}", endpoints.without_body(self, self._get_model)),
            Route("/tokenize", endpoints.with_body(self, jobs.tokenize), methods=post),
            Route("/detokenize", endpoints.with_body(self, jobs.detokenize), methods=post),
        ]

    def error_body(self, failure: HttpFailure) -> Json:
        if failure.status == 429:
            kind = "rate_limit_error"
        elif failure.status < 500:
            kind = "invalid_request_error"
        else:
            kind = "server_error"
        code = None
        if failure.code:
            code = ERROR_CODES.get(failure.code, failure.code.name.lower())
        error = {"message": failure.message, "type": kind, "param": failure.field, "code": code}
        return {"error": error}

    def error_event(self, failure: HttpFailure) -> bytes:
        return data_event(self.error_body(failure))

    def _model_card(self, model: Preprocessor) -> Json:
        return {
            "id": model.model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "pdmesh",
            "max_model_len": model.served_context_length or None,
        }

    def _list_models(self, _: HttpRequest, catalog: Catalog) -> Json:
        return {"object": "list", "data": list(map(self._model_card, catalog.models))}

    def _get_model(self, http: HttpRequest, catalog: Catalog) -> Json:
        return self._model_card(catalog.select(http.path_params["name"]))
