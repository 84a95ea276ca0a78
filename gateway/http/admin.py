"""The routes for operators: health and readiness, which are open, and those for the admin key."""

import asyncio

import grpc
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError
from pdmesh.v1.worker_pb2 import FlushCacheRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from ..admission import Admission
from ..auth import GatewayAuth
from ..routing.router import Router
from ..routing.workers import WorkerState
from ..telemetry.metrics import Metrics
from ..telemetry.timelines import Timelines
from .bodies import Handler, json_response
from .worker_reports import SERVING_STATES, describe_workers

FLUSH_CACHE_TIMEOUT_S = 10.0


class AdminRoutes:
    def __init__(
        self,
        settings: GatewaySettings,
        grpc_address: str,
        auth: GatewayAuth,
        router: Router,
        admission: Admission,
        metrics: Metrics,
        timelines: Timelines,
    ) -> None:
        self._model_name = settings.model_name
        self._bootstrap_address = settings.bootstrap
        self._grpc_address = grpc_address
        self._auth = auth
        self._router = router
        self._admission = admission
        self._metrics = metrics
        self._timelines = timelines

    def routes(self) -> list[Route]:
        return [
            Route("/health", self._get_health),
            Route("/ready", self._get_ready),
            Route("/mesh", self._admin_only(self._get_mesh)),
            Route("/requests", self._admin_only(self._get_requests)),
            Route("/metrics", self._admin_only(self._get_metrics)),
            Route("/flush_cache", self._admin_only(self._flush_caches), methods=["POST"]),
        ]

    def _admin_only(self, handler: Handler) -> Handler:
        async def checked(http: HttpRequest) -> Response:
            self._auth.check_admin(http.headers.get("authorization"))
            return await handler(http)

        return checked

    async def _get_health(self, _: HttpRequest) -> Response:
        return json_response({"status": "ok"})

    async def _get_ready(self, _: HttpRequest) -> Response:
        if reason := self._admission.why_not_ready():
            return json_response({"status": "not ready", "reason": reason}, 503)
        return json_response({"status": "ready"})

    async def _get_mesh(self, _: HttpRequest) -> Response:
        mesh = {
            "model": self._model_name,
            "bootstrap": self._bootstrap_address,
            "grpc": self._grpc_address,
            "workers": await describe_workers(self._router.workers.values()),
        }
        return json_response(mesh)

    async def _get_requests(self, _: HttpRequest) -> Response:
        requests = [timeline.describe() for timeline in self._timelines.recent]
        return json_response({"requests": requests})

    async def _get_metrics(self, _: HttpRequest) -> Response:
        workers = await describe_workers(self._router.workers.values())
        is_ready = self._admission.why_not_ready() is None
        text = self._metrics.render(workers, self._admission.num_answers, is_ready)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _flush_caches(self, _: HttpRequest) -> Response:
        workers = [
            worker
            for worker in self._router.workers.values()
            if worker.status.state in SERVING_STATES and not worker.mismatch
        ]
        counts = await asyncio.gather(*map(_flush_cache, workers))
        pages_freed = {worker.id: count for worker, count in zip(workers, counts, strict=True)}
        if silent := [worker_id for worker_id, count in pages_freed.items() if count is None]:
            reason = f"not flushed, for want of an answer: {', '.join(silent)}"
            raise RequestError(Code.UNAVAILABLE, reason)
        return json_response({"pages_freed": pages_freed})


async def _flush_cache(worker: WorkerState) -> int | None:
    """Returns how many pages the worker freed, or None if it didn't answer."""
    try:
        with worker.remote.in_use() as channel:
            stub = WorkerStub(channel)
            reply = await stub.FlushCache(FlushCacheRequest(), timeout=FLUSH_CACHE_TIMEOUT_S)
    except grpc.RpcError:
        return None
    return int(reply.pages_freed)
