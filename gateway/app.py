"""Puts the gateway together, and runs its two servers."""

import asyncio
import gc
import logging
import os
from dataclasses import replace

from pdmesh.checkpoint.files import locate
from pdmesh.config.model_list import MODEL_IDENTITY
from pdmesh.config.settings import GatewaySettings
from pdmesh.config.values import join_address
from pdmesh.errors import StartupError
from pdmesh.launch.control import SupervisorClient
from pdmesh.membership.registry import WorkerRegistry
from pdmesh.rpc.addresses import advertised_host
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.options import Heartbeat, listen
from pdmesh.rpc.server import RpcServer
from pdmesh.runtime.descriptors import DescriptorShares
from pdmesh.runtime.process import announce
from pdmesh.tasks import together, until
from pdmesh.v1 import admin_pb2, admin_pb2_grpc, inference_pb2

from .anthropic.routes import AnthropicApi
from .auth import GatewayAuth
from .control.balancer import Balancer
from .control.lock import ChangeLock
from .control.operations import Operations
from .http.admin import AdminRoutes
from .http.client_api import ClientApi
from .http.control_routes import control_routes
from .http.endpoints import Endpoints
from .http.routes import http_app
from .http.server import FLUSH_TIMEOUT_S, HttpServer
from .intake import Intake
from .limits import MAX_BODY_BYTES
from .openai.routes import OpenAiApi
from .responses.routes import ResponsesApi
from .routing.router import Router
from .rpc.admin import AdminService
from .rpc.service import SERVICE, InferenceService
from .served_model import ServedModel
from .serving import Serving

log = logging.getLogger(__name__)

CLIENT_APIS: list[type[ClientApi]] = [OpenAiApi, ResponsesApi, AnthropicApi]
"""Each is a `ClientApi` with a folder of its own. Other routes have the first one's error shape."""


async def serve(settings: GatewaySettings, drain: asyncio.Event) -> None:
    auth = GatewayAuth(settings)
    credentials = ClusterCredentials.of(settings, settings.bootstrap)
    try:
        listener = listen(settings.host, settings.port)
    except OSError as error:
        raise StartupError(f"{error.strerror}; see --host and --port") from None
    max_connections = DescriptorShares.of_this_process().grpc_connections
    rpc = RpcServer(
        settings.host,
        settings.grpc_port,
        replace(auth.client_keys, self_checking_services=(f"/{SERVICE}/",)),
        auth.tls,
        "--grpc-port",
        MAX_BODY_BYTES,
        options=[("grpc.max_allowed_incoming_connections", max_connections)],
    )
    auth.warn_if_exposed(settings.host)
    host = advertised_host(settings)
    scheme = "https" if auth.tls else "http"
    url = f"{scheme}://{join_address(host, listener.getsockname()[1])}"
    grpc_address = join_address(host, rpc.port)

    _warn_of_replaced_settings(settings)
    serving = Serving([await _load(each) for each in settings.for_each_model()])
    admission = serving.admission
    intake = Intake(serving.models, admission)
    metrics = serving.metrics
    heartbeat = Heartbeat(settings.heartbeat_s, settings.heartbeat_timeout_s)
    registry = WorkerRegistry(
        settings.bootstrap, credentials, heartbeat, serving.on_worker, follows_loads=True
    )

    lock = ChangeLock(settings.bootstrap, credentials)
    routers = [model.router for model in serving.models]
    supervisor = await SupervisorClient.of(os.environ)
    operations = Operations(routers, admission, lock, supervisor, settings.drain_timeout_s)
    balancers = [
        Balancer(model.settings, model.router, lock, metrics.wanted_workers)
        for model in serving.models
        if model.settings.role_balancing == "auto"
    ]

    service = InferenceService(
        auth, serving.generate, intake, metrics, serving.access_log, settings.client_timeout_s
    )
    service.add_to(rpc.server)
    admin_pb2_grpc.add_AdminServicer_to_server(AdminService(auth, operations), rpc.server)
    await rpc.start(inference_pb2.DESCRIPTOR, admin_pb2.DESCRIPTOR, serving=False)

    endpoints = Endpoints(auth, intake, serving.generate, metrics)
    apis = [api(endpoints) for api in CLIENT_APIS]
    admin = AdminRoutes(settings.bootstrap, grpc_address, auth, serving)
    admin_routes = admin.routes() + control_routes(auth, operations)
    app = http_app(apis, admin_routes, metrics, serving.access_log, settings.cors_origins)
    http = HttpServer(app, settings)

    gc.freeze()  # Later collections, which stall every stream, then have little to walk.
    log.info("listening on %s, and for gRPC on %s", url, grpc_address)
    announce(http=url, grpc=grpc_address)

    async def stop_when_drained() -> None:
        await drain.wait()
        await admission.drain(settings.drain_timeout_s)
        http.should_exit = True
        await rpc.stop(FLUSH_TIMEOUT_S)

    try:
        await until(
            together(http.serve([listener]), stop_when_drained()),
            registry.run(),
            serving.history.run(),
            _follow_workers(serving, rpc),
            admission.run_handovers(settings.handover_delay_s),
            *(balancer.run() for balancer in balancers),
        )
    finally:
        await rpc.stop()


def _warn_of_replaced_settings(settings: GatewaySettings) -> None:
    for name in MODEL_IDENTITY:
        if settings.models and name in settings.model_fields_set:
            log.warning("%s has no effect on the gateway: each of its `models` has its own", name)


async def _load(settings: GatewaySettings) -> ServedModel:
    folder = await asyncio.to_thread(
        locate, settings.model, weights=False, revision=settings.model_revision
    )
    model = ServedModel(settings, folder)
    log.info(
        "%s has a vocabulary of %d tokens, and its context limit is %s",
        model.name,
        model.vocab_size,
        model.max_context_length or "not stated",
    )
    log.info("%s: %s", model.name, model.chat_template.format.describe())
    return model


async def _follow_workers(serving: Serving, rpc: RpcServer) -> None:
    """Watches new workers' caches, and keeps gRPC health saying what `/ready` says."""
    was_ready = False

    async def follow(router: Router) -> None:
        nonlocal was_ready
        while True:
            await router.changed.wait()
            router.changed.clear()
            router.watch_caches()
            is_ready = serving.admission.why_not_ready() is None
            if is_ready != was_ready:
                was_ready = is_ready
                await rpc.set_serving(is_ready)

    await together(*(follow(model.router) for model in serving.models))
