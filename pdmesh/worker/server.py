"""Puts a worker together: it holds a lease, runs an engine, and hosts a role until it drains."""

import asyncio
import logging
from collections import Counter

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import join_address, parse_ports
from pdmesh.engine.interface import EngineContext, EngineFactory, LoadedModel
from pdmesh.kv_transfer.interface import TransferStats
from pdmesh.kv_transfer.transport.available import candidates, check_rdma
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.membership.bootstrap_client import Registration
from pdmesh.rpc.addresses import advertised_host, check_reachable
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.rpc.server import RpcServer
from pdmesh.runtime.cores import this_machine
from pdmesh.tasks import until
from pdmesh.v1 import worker_pb2, worker_pb2_grpc
from pdmesh.v1.worker_pb2 import WORKER_STATE_READY, WORKER_STATE_STARTING, WorkerState
from pdmesh.worker.lifecycle import Lifecycle
from pdmesh.worker.replicas import ReplicaSet
from pdmesh.worker.role import Role, RoleContext
from pdmesh.worker.servicer import WorkerServicer
from pdmesh.worker.status import StatusReporter, describe_model, describe_worker

log = logging.getLogger(__name__)

FLUSH_GRACE_S = 2.0
"""How long the last messages of finished calls get to leave before the server stops."""


class Worker:
    def __init__(
        self,
        settings: WorkerSettings,
        role_class: type[Role],
        make_engine: EngineFactory,
        drain_requested: asyncio.Event,
    ) -> None:
        """Raises StartupError for the faults that show before any model is loaded."""
        num_threads = settings.num_threads or this_machine().num_threads
        settings = settings.model_copy(update={"num_threads": num_threads})
        self._settings = settings
        self._role_class = role_class
        self._fallbacks: Counter[str] = Counter()
        self._transfer_stats = TransferStats()

        host = advertised_host(settings)
        check_reachable(host, settings)
        self._credentials = ClusterCredentials.of(settings, settings.bootstrap)
        transport_config = self._configure_transports(host)
        engine_context = EngineContext(transport_config, self._fallbacks, self._on_load_change)
        self._engine = make_engine(settings, engine_context)
        self._rpc = RpcServer.for_cluster(settings.host, settings.port, self._credentials)

        address = join_address(host, self._rpc.port)
        self.info = describe_worker(
            settings, role_class.kind, address, self._engine.kernels, transport_config.staging_bytes
        )
        self.lifecycle = Lifecycle(
            self.info.incarnation, drain_requested, self._on_record_change, self._on_enter
        )
        self.status = StatusReporter(
            self.info, self.lifecycle, self._transfer_stats, self._fallbacks
        )
        self._registration = Registration(
            settings.bootstrap, self._credentials, self.status.record, self.status.load
        )

    async def run(self) -> None:
        """Returns once the worker has drained."""
        await self._engine.start()
        loaded: asyncio.Future[LoadedModel] = asyncio.Future()
        try:
            # It registers while it loads, so that its peers know that it is on its way.
            await until(
                self._drain_when_asked(),
                self._registration.run(),
                self._engine.run(loaded),
                self._host_role(loaded),
            )
        finally:
            await self._rpc.stop()
        if self.lifecycle.exit_error:
            raise self.lifecycle.exit_error

    async def _host_role(self, loaded: asyncio.Future[LoadedModel]) -> None:
        model = await asyncio.shield(loaded)  # The engine may still set it while it is cancelled.
        self.info.MergeFrom(describe_model(self._settings, model))
        self.info.kernels = self._engine.kernels
        context = RoleContext(
            self.info,
            self.status.record,
            ReplicaSet(model),
            self.lifecycle,
            self._credentials,
            self._transfer_stats,
            self._fallbacks,
        )
        role = self._role_class(self._settings, context)
        self.status.include(model.replicas, role.pairings)
        self._on_record_change()

        servicer = WorkerServicer(
            self.lifecycle, model.replicas, self.status.record, self._on_load_change
        )
        worker_pb2_grpc.add_WorkerServicer_to_server(servicer, self._rpc.server)
        role.add_to_server(self._rpc.server)
        await self._rpc.start(role.service_file, worker_pb2.DESCRIPTOR, serving=False)
        await role.run()

    async def _drain_when_asked(self) -> None:
        """A handoff's call lasts until its last read, so its pages outlive the reads that count."""
        await self.lifecycle.drain_requested.wait()
        if self.lifecycle.state == WORKER_STATE_STARTING:
            return
        await self.lifecycle.drain(self._settings.drain_timeout_s)
        await self._rpc.stop(FLUSH_GRACE_S)
        log.info("drained")

    def _configure_transports(self, advertised: str) -> TransportConfig:
        settings = self._settings
        ports = parse_ports(settings.transport_ports) if settings.transport_ports else None
        transports = candidates(settings.transport, self._fallbacks)
        check_rdma(settings, transports)
        network = Network(settings.host, advertised, ports, credentials=self._credentials)
        return TransportConfig(transports, network, settings.staging_buffer_mb << 20)

    def _on_load_change(self) -> None:
        self._registration.report_load()

    def _on_record_change(self) -> None:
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
