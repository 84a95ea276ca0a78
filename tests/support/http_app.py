"""The gateway's HTTP app in memory, with a function of the test's in place of the workers."""

import httpx2
from pdmesh.gateway.admission import Admission
from pdmesh.gateway.app import CLIENT_APIS
from pdmesh.gateway.auth import GatewayAuth
from pdmesh.gateway.http.endpoints import Endpoints
from pdmesh.gateway.http.routes import http_app
from pdmesh.gateway.intake import Intake
from pdmesh.gateway.served_model import ServedModel
from pdmesh.gateway.telemetry.access_log import AccessLog
from pdmesh.gateway.telemetry.metrics import Metrics

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_STOP


async def follow_salt(prepared, reservation, span, backlog):
    """Says the words of `cache_salt`. It fails at `crash`, and at the name of an error's code."""
    for word in prepared.request.cache_salt.split():
        if word == "crash":
            raise ZeroDivisionError
        if word in Code.__members__:
            raise RequestError(Code[word], "it was told to fail")
        yield GenerateResponse(text=word)
    yield GenerateResponse(finish_reason=FINISH_REASON_STOP)


def client_of(model, admin_routes=(), **settings):
    settings = GatewaySettings(model=str(model), served_model_name="tiny", **settings)
    served = ServedModel(settings, model)
    metrics = Metrics()
    intake = Intake([served], Admission([served.router]))
    endpoints = Endpoints(GatewayAuth(settings), intake, follow_salt, metrics)
    apis = [api(endpoints) for api in CLIENT_APIS]
    app = http_app(apis, list(admin_routes), metrics, AccessLog(["tiny"]), settings.cors_origins)
    transport = httpx2.ASGITransport(app, raise_app_exceptions=False)
    return httpx2.AsyncClient(transport=transport, base_url="http://gateway")
