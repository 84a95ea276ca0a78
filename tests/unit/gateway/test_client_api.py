"""A second client API needs only its own shapes: the endpoints supply everything else."""

import httpx2
import pytest
from pdmesh.gateway.admission import Admission
from pdmesh.gateway.auth import GatewayAuth
from pdmesh.gateway.http.client_api import ClientApi
from pdmesh.gateway.http.endpoints import Endpoints
from pdmesh.gateway.http.reply_writer import ReplyWriter
from pdmesh.gateway.http.routes import http_app
from pdmesh.gateway.intake import Intake
from pdmesh.gateway.openai.routes import OpenAiApi
from pdmesh.gateway.request import Request
from pdmesh.gateway.served_model import ServedModel
from pdmesh.gateway.telemetry.access_log import AccessLog
from pdmesh.gateway.telemetry.metrics import Metrics
from starlette.routing import Route

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.inference_pb2 import GenerateResponse

KEY = {"x-key": "k"}
TOO_MANY_BYTES = 1 << 40


class PlainWriter(ReplyWriter):
    is_streamed = True

    def __init__(self, data, catalog):
        self.request = Request("plain-1", None, ["a"], SamplingParams(), cache_salt=data.decode())
        if data.startswith(b"hoard"):
            self.num_kept_bytes = TOO_MANY_BYTES

    def whole(self, outputs):
        raise NotImplementedError

    def events(self, output):
        if output.text == "hoard":
            self.num_kept_bytes = TOO_MANY_BYTES
        return f"<{output.text}>".encode()

    def closing_events(self):
        return b"end"


class PlainApi(ClientApi):
    """It has a route, a key header, events and an error shape of its own."""

    def routes(self):
        return [Route("/plain", self._endpoints.generating(self, PlainWriter), methods=["POST"])]

    def authorization(self, http):
        return f"Bearer {http.headers.get('x-key')}"

    def error_body(self, failure):
        return {"trouble": failure.status}

    def error_event(self, failure):
        return f"trouble {failure.status}".encode()


async def echo_words(prepared, reservation, span, backlog):
    """Answers with the words of the salt, and says the tenant in place of `who`."""
    request = prepared.request
    for word in request.cache_salt.replace("who", request.tenant).split():
        if word == "fail":
            raise RequestError(Code.UNAVAILABLE, "no worker is left")
        yield GenerateResponse(text=word)


@pytest.fixture
async def client(model):
    settings = GatewaySettings(model=str(model), api_key="k", max_queued_requests=1)
    served = ServedModel(settings, model)
    metrics = Metrics()
    intake = Intake([served], Admission([served.router]))
    endpoints = Endpoints(GatewayAuth(settings), intake, echo_words, metrics)
    apis = [api(endpoints) for api in (OpenAiApi, PlainApi)]
    transport = httpx2.ASGITransport(http_app(apis, [], metrics, AccessLog([])))
    async with httpx2.AsyncClient(transport=transport, base_url="http://gateway") as client:
        yield client


@pytest.mark.parametrize(
    ("prompt", "events"), [("a who", "<a><0>end"), ("a fail", "<a>trouble 503")]
)
async def test_a_second_api_streams_in_its_own_events(client, prompt, events):
    response = await client.post("/plain", content=prompt, headers=KEY)
    assert (response.status_code, response.text) == (200, events)
    assert response.headers["x-request-id"] == "plain-1"


@pytest.mark.parametrize(
    ("prompt", "reply"), [("hoard a", '{"trouble":429}'), ("a hoard b", "<a><hoard>trouble 429")]
)
async def test_what_a_writer_keeps_counts_against_the_gateways_memory(client, prompt, reply):
    assert (await client.post("/plain", content=prompt, headers=KEY)).text == reply
    assert (await client.post("/plain", content="a", headers=KEY)).text == "<a>end"


@pytest.mark.parametrize(
    ("method", "headers", "status"), [("POST", KEY, 503), ("POST", {}, 401), ("PUT", KEY, 405)]
)
async def test_errors_on_a_second_apis_route_have_its_shape(client, method, headers, status):
    response = await client.request(method, "/plain", content="fail", headers=headers)
    assert (response.status_code, response.json()) == (status, {"trouble": status})


@pytest.mark.parametrize(("path", "status"), [("/v1/models", 401), ("/nowhere", 404)])
async def test_errors_on_other_routes_keep_openais_shape(client, path, status):
    response = await client.get(path, headers=KEY)
    assert response.status_code == status
    assert response.json()["error"]["type"] == "invalid_request_error"
