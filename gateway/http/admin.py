"""The routes for operators: health and readiness, which are open, and those for the admin key."""

import asyncio

import grpc
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from pdmesh.errors import Code, RequestError, invalid
from pdmesh.v1.worker_pb2 import FlushCacheRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from ..auth import GatewayAuth
from ..limits import MAX_QUOTED_CHARACTERS
from ..routing.router import Router
from ..routing.workers import WorkerState
from ..serving import Serving
from ..telemetry.progress import update_progress
from .bodies import Handler, json_response
from .mesh_report import describe_mesh
from .worker_reports import SERVING_STATES

FLUSH_CACHE_TIMEOUT_S = 10.0


class AdminRoutes:
    def __init__(
        self, bootstrap_address: str, grpc_address: str, auth: GatewayAuth, serving: Serving
    ) -> None:
        self._bootstrap_address = bootstrap_address
        self._grpc_address = grpc_address
        self._auth = auth
        self._serving = serving
        self._admission = serving.admission

    def routes(self) -> list[Route]:
        return [
            Route("/health", self._get_health),
            Route("/ready", self._get_ready),
            Route("/access", self._get_access),
            Route("/history", self._admin_only(self._get_history)),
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

    def _named_router(self, http: HttpRequest) -> Router | None:
        """Returns the router of the model that `?model=` names. The error lists no other names."""
        name = http.query_params.get("model")
        if name is None:
            return None
        for model in self._serving.models:
            if model.name == name:
                return model.router
        reason = f"{name[:MAX_QUOTED_CHARACTERS]!r} is not served here"
        raise RequestError(Code.NOT_FOUND, f"model: {reason}", "model")

    async def _get_ready(self, http: HttpRequest) -> Response:
        admission = self._admission
        router = self._named_router(http)
        if reason := admission.why_model_not_ready(router) if router else admission.why_not_ready():
            return json_response({"status": "not ready", "reason": reason}, 503)
        return json_response({"status": "ready"})

    async def _get_access(self, http: HttpRequest) -> Response:
        """Tells the page which keys there are, and what the caller's key opens."""
        return json_response(self._auth.describe_access(http.headers.get("authorization")))

    async def _get_mesh(self, _: HttpRequest) -> Response:
        addresses = {"bootstrap": self._bootstrap_address, "grpc": self._grpc_address}
        return json_response(await describe_mesh(self._serving) | addresses)

    async def _get_history(self, http: HttpRequest) -> Response:
        try:
            since = float(http.query_params.get("since", 0))
        except ValueError:
            raise invalid("since", "must be a time in seconds since 1970") from None
        events = list(self._serving.worker_events.recent)
        return json_response(self._serving.history.describe(since) | {"events": events})

    async def _get_requests(self, http: HttpRequest) -> Response:
        access_log = self._serving.access_log
        wanted_id = http.query_params.get("id")
        await update_progress(access_log.running(wanted_id), self._serving.dispatch.workers())
        if wanted_id is None:
            latest = access_log.latest_answers()
            return json_response({"requests": latest, "refused": access_log.latest_refusals()})
        if found := access_log.find(wanted_id):
            return json_response({"requests": found})
        quoted = repr(wanted_id[:MAX_QUOTED_CHARACTERS])
        message = (
            f"this gateway remembers no request with the id {quoted}; look in its log, or ask the "
            "gateway that served it"
        )
        return json_response({"error": {"message": message, "param": "id"}}, 404)

    async def _get_metrics(self, _: HttpRequest) -> Response:
        mesh = await describe_mesh(self._serving)
        is_ready = self._admission.why_not_ready() is None
        text = self._serving.metrics.render(mesh["models"], mesh["workers"], is_ready)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _flush_caches(self, http: HttpRequest) -> Response:
        router = self._named_router(http)
        workers = [
            worker
            for worker in (router.workers.values() if router else self._serving.dispatch.workers())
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
