"""One role's time on a worker: its server, its lease and its state, until it has drained."""

import asyncio
import copy
import logging
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pdmesh.config.roles import role_settings_of
from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import join_address
from pdmesh.kv_transfer.interface import TransferStats
from pdmesh.membership.bootstrap_client import Registration
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.server import RpcServer
from pdmesh.tasks import until
from pdmesh.v1 import worker_pb2, worker_pb2_grpc
from pdmesh.v1.worker_pb2 import (
    WORKER_STATE_READY,
    WORKER_STATE_STARTING,
    SwitchRoleRequest,
    WorkerInfo,
    WorkerState,
)
from pdmesh.worker.lifecycle import Lifecycle, Switch
from pdmesh.worker.replicas import ReplicaSet
from pdmesh.worker.role import Role, RoleContext
from pdmesh.worker.servicer import WorkerServicer
from pdmesh.worker.status import StatusReporter

log = logging.getLogger(__name__)

FLUSH_GRACE_S = 2.0
"""How long the last messages of finished calls get to leave before the server stops."""


@dataclass(frozen=True)
class WorkerContext:
    """What a worker gives each of its incarnations."""

    advertised_host: str
    credentials: ClusterCredentials
    transfer_stats: TransferStats
    fallbacks: Counter[str]
    drain_requested: asyncio.Event
    plan_switch: Callable[[SwitchRoleRequest], Switch]


class Incarnation:
    """Peers take each incarnation for a new worker, so nothing that they cache goes stale."""

    def __init__(
        self,
        settings: WorkerSettings,
        role_class: type[Role],
        shared_info: WorkerInfo,
        context: WorkerContext,
    ) -> None:
        """Binds its port at once, or raises StartupError."""
        self._settings = settings
        self._role_class = role_class
        self._role: Role | None = None
        self._context = context
        self._rpc = RpcServer.for_cluster(settings.host, settings.port, context.credentials)
        self.info = info = copy.deepcopy(shared_info)
        info.incarnation = uuid.uuid4().hex
        info.role = role_class.kind
        info.address = join_address(context.advertised_host, self._rpc.port)
        info.role_settings = role_settings_of(settings)
        self.lifecycle = Lifecycle(info.incarnation, self._report_record, self._on_enter)
        self.status = StatusReporter(
            info, self.lifecycle, context.transfer_stats, context.fallbacks
        )
        self._registration = Registration(
            settings.bootstrap, context.credentials, self.status.record, self.status.load
        )

    async def run(self, get_replicas: Callable[[], Awaitable[ReplicaSet]]) -> None:
        """Returns once it has drained. It registers at once, so that its peers expect it."""
        try:
            await until(
                self._drain_when_asked(),
                self._follow_drain_signal(),
                self._registration.run(),
                self._host_role(get_replicas),
            )
        finally:
            await self._rpc.stop()
        if self._role and self.lifecycle.switch:
            await self._role.close()

    def report_load(self) -> None:
        self._registration.report_load()

    async def _host_role(self, get_replicas: Callable[[], Awaitable[ReplicaSet]]) -> None:
        replicas = await get_replicas()
        context = self._context
        role_context = RoleContext(
            self.info,
            self.status.record,
            replicas,
            self.lifecycle,
            context.credentials,
            context.transfer_stats,
            context.fallbacks,
        )
        role = self._role = self._role_class(self._settings, role_context)
        self.status.include(replicas.all, role.pairings)
        self._report_record()

        servicer = WorkerServicer(
            self.lifecycle, replicas.all, self.status.record, self.report_load, context.plan_switch
        )
        worker_pb2_grpc.add_WorkerServicer_to_server(servicer, self._rpc.server)
        role.add_to_server(self._rpc.server)
        await self._rpc.start(role.service_file, worker_pb2.DESCRIPTOR, serving=False)
        await role.run()

    async def _follow_drain_signal(self) -> None:
        await self._context.drain_requested.wait()
        self.lifecycle.drain_and_exit()

    async def _drain_when_asked(self) -> None:
        """A handoff's call lasts until its last read, so its pages outlive the reads that count."""
        await self.lifecycle.drain_requested.wait()
        if self.lifecycle.state == WORKER_STATE_STARTING:
            return
        await self.lifecycle.drain(self._settings.drain_timeout_s)
        await self._rpc.stop(FLUSH_GRACE_S)
        log.info("drained")

    def _report_record(self) -> None:
        self._registration.report_record()

    async def _on_enter(self, state: WorkerState.ValueType) -> None:
        await self._rpc.set_serving(state == WORKER_STATE_READY)
        if state == WORKER_STATE_READY:
            log.info(
                "ready on %s: kernels %s, threads %d, ranks %dx%d, transport %s",
                self.info.address,
                self.info.kernels,
                self.info.num_threads,
                self.info.num_replicas,
                len(self.info.geometries),
                self.info.transports[0],
            )
