"""Puts a worker together: it runs an engine, and hosts one role after another until it drains."""

import asyncio
import logging
from collections import Counter
from functools import partial

from pdmesh.config.roles import role_of, with_role
from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.interface import EngineContext, EngineFactory, LoadedModel
from pdmesh.errors import invalid
from pdmesh.kv_transfer.interface import TransferStats
from pdmesh.membership.records import ROLE_NAMES
from pdmesh.rpc.node_server import NodeServer
from pdmesh.runtime.process import announce
from pdmesh.tasks import until
from pdmesh.v1.worker_pb2 import SwitchRoleRequest, WorkerInfo
from pdmesh.worker.incarnation import Incarnation, WorkerContext
from pdmesh.worker.lifecycle import Lifecycle, Switch
from pdmesh.worker.node import configure_transports, with_threads
from pdmesh.worker.replicas import ReplicaSet
from pdmesh.worker.role import Role, load_role
from pdmesh.worker.status import StatusReporter, describe_model, describe_worker

log = logging.getLogger(__name__)

MAX_REASON_CHARACTERS = 512


class Worker:
    def __init__(
        self,
        settings: WorkerSettings,
        role_class: type[Role],
        make_engine: EngineFactory,
        drain_requested: asyncio.Event,
    ) -> None:
        """Raises StartupError for the faults that show before any model is loaded."""
        settings = with_threads(settings)
        self._first_settings = settings
        fallbacks: Counter[str] = Counter()
        transport_config = configure_transports(settings, fallbacks)
        host = transport_config.network.advertise_host
        credentials = transport_config.network.credentials
        self._context = WorkerContext(
            host, credentials, TransferStats(), fallbacks, drain_requested, self._plan_switch
        )
        self._node_server = NodeServer(settings, credentials, drain_requested)
        engine_context = EngineContext(
            transport_config, fallbacks, self._on_load_change, self._node_server.nodes
        )
        self._engine = make_engine(settings, engine_context)
        info = describe_worker(settings, self._engine.kernels, transport_config.staging_bytes)
        self._incarnation = Incarnation(settings, role_class, info, self._context)

    @property
    def info(self) -> WorkerInfo:
        return self._incarnation.info

    @property
    def lifecycle(self) -> Lifecycle:
        return self._incarnation.lifecycle

    @property
    def status(self) -> StatusReporter:
        return self._incarnation.status

    async def run(self) -> None:
        """Returns once the worker has drained."""
        await self._engine.start()
        loaded: asyncio.Future[LoadedModel] = asyncio.Future()
        async with self._node_server:
            await until(
                self._host_roles(loaded), self._engine.run(loaded), self._node_server.watch()
            )
            if self.lifecycle.exit_error:
                raise self.lifecycle.exit_error

    async def _host_roles(self, loaded: asyncio.Future[LoadedModel]) -> None:
        await self._incarnation.run(partial(self._await_model, loaded))
        while switch := self.lifecycle.switch:
            self._begin_role(switch)
            await self._incarnation.run(partial(_retune, loaded.result(), switch.settings))

    async def _await_model(self, loaded: asyncio.Future[LoadedModel]) -> ReplicaSet:
        model = await asyncio.shield(loaded)  # The engine may still set it while it is cancelled.
        self.info.MergeFrom(describe_model(self._first_settings, model))
        self.info.kernels = self._engine.kernels
        self._node_server.announce_loaded()
        return ReplicaSet(model)

    def _plan_switch(self, request: SwitchRoleRequest) -> Switch:
        role = ROLE_NAMES.get(request.role)
        if role is None or request.role == self.info.role:
            raise invalid("role", "must be the role that the worker doesn't have")
        reason = request.reason or "it was asked to"
        if len(reason) > MAX_REASON_CHARACTERS or not reason.isprintable():
            raise invalid("reason", f"must be at most {MAX_REASON_CHARACTERS} printable characters")
        settings = self._first_settings
        if role != role_of(settings):
            try:
                settings = with_role(settings, role, request.role_settings)
            except ValueError as error:
                raise invalid("role", f"this worker can't be {role}: {error}") from None
        return Switch(request.role, settings, reason)

    def _begin_role(self, switch: Switch) -> None:
        role = role_of(switch.settings)
        log.info("switching to %s, because %s", role, switch.reason)
        self._incarnation = Incarnation(switch.settings, load_role(role), self.info, self._context)
        self.info.switch_reason = switch.reason
        self.lifecycle.established = True  # It has served, so it stays even if it is refused.
        announce(role=role)

    def _on_load_change(self) -> None:
        self._incarnation.report_load()


async def _retune(model: LoadedModel, settings: WorkerSettings) -> ReplicaSet:
    await asyncio.gather(*(replica.take_role(settings) for replica in model.replicas))
    return ReplicaSet(model)
