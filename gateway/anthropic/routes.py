"""The routes of Anthropic's API, with its key header and its errors."""

from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.routing import Match, Route
from starlette.types import Scope

from pdmesh.errors import Code

from ..catalog import Catalog
from ..http.bodies import named_event
from ..http.client_api import ClientApi, HttpFailure
from ..http.endpoints import Endpoints
from ..preprocessor import Preprocessor
from ..request import Json
from . import jobs

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
"""Any other status is that of an `invalid_request_error`."""
FIELD_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "thinking",
    "continue_final_message": "messages",
}
"""The checks that all APIs share name these fields as OpenAI's API does."""
THREAD_DETAILS: Json = {"details": {"error_code": "thread_unsupported_request"}}
"""The `anthropic` package's tool runner asks for a thread, and at this code goes on without one."""
KEY_REFUSAL = (
    "the API key is missing or wrong; send it as `x-api-key: KEY` or as `Authorization: Bearer "
    "KEY`, which is the one that counts if there are both"
)


class AnthropicApi(ClientApi):
    request_id_headers = (*ClientApi.request_id_headers, "request-id")

    def __init__(self, endpoints: Endpoints) -> None:
        super().__init__(endpoints)
        self._started = datetime.now(UTC).isoformat(timespec="seconds")

    def routes(self) -> list[Route]:
        endpoints = self._endpoints
        create = endpoints.generating(self, jobs.create)
        count_tokens = endpoints.with_body(self, jobs.count_tokens)
        return [
            Route("/v1/messages", create, methods=["POST"]),
            Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
            _SharedRoute("/v1/models", endpoints.without_body(self, self._list_models)),
            _SharedRoute("/v1/models/{name:path}", endpoints.without_body(self, self._get_model)),
        ]

    def authorization(self, http: HttpRequest) -> str | None:
        """A client that has been given a token still sends any key that its environment has."""
        authorization = http.headers.get("authorization", "")
        if authorization.lower().startswith("bearer "):
            return authorization
        return f"Bearer {http.headers.get('x-api-key', '')}"

    def error_body(self, failure: HttpFailure) -> Json:
        return {"type": "error", "error": _error(failure)}

    def error_event(self, failure: HttpFailure) -> bytes:
        return named_event(self.error_body(failure))

    def _model_info(self, model: Preprocessor) -> Json:
        context_length = model.served_context_length or None
        return {
            "type": "model",
            "id": model.model_name,
            "display_name": model.model_name,
            "created_at": self._started,
            "lifecycle": "active",
            "max_input_tokens": context_length,
            "max_tokens": context_length,
        }

    def _list_models(self, _: HttpRequest, catalog: Catalog) -> Json:
        data = list(map(self._model_info, catalog.models))
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return {"data": data, "has_more": False, **ends}

    def _get_model(self, http: HttpRequest, catalog: Catalog) -> Json:
        return self._model_info(catalog.select(http.path_params["name"]))


def _error(failure: HttpFailure) -> Json:
    message = KEY_REFUSAL if failure.code is Code.UNAUTHENTICATED else failure.message
    if failure.field in FIELD_NAMES and message.startswith(f"{failure.field}:"):
        message = message.replace(failure.field, FIELD_NAMES[failure.field], 1)
    error = {"type": ERROR_TYPES.get(failure.status, "invalid_request_error"), "message": message}
    return error | THREAD_DETAILS if failure.field == "thread" else error


class _SharedRoute(Route):
    """OpenAI's API has this path too. Only Anthropic's clients send `anthropic-version`."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        if match is Match.NONE or "anthropic-version" not in Headers(scope=scope):
            return Match.NONE, {}
        return match, child_scope
