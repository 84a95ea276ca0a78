"""A worker's life: load the model, offer its memory, hold a lease, and run the engine."""

import asyncio
import logging
import os
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from google.protobuf.descriptor import FileDescriptor

from pdmesh.checkpoint.fingerprint import fingerprint
from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import join_address, parse_ports
from pdmesh.engine import build
from pdmesh.engine.engine import Engine
from pdmesh.engine.scheduler import Scheduler
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.handoff.negotiation import PROTOCOL_VERSION
from pdmesh.kv.pool import allocate_bytes
from pdmesh.launch.cores import this_machine
from pdmesh.launch.process import together
from pdmesh.models.families import fetch
from pdmesh.rpc.addresses import advertised_host, check_reachable
from pdmesh.rpc.membership import Registration
from pdmesh.rpc.server import RpcServer
from pdmesh.rpc.status import Context
from pdmesh.transport.base import Network
from pdmesh.transport.select import Transports, candidates
from pdmesh.v1 import worker_pb2, worker_pb2_grpc
from pdmesh.v1.worker_pb2 import Pairing, WorkerInfo, WorkerRecord, WorkerStatus

log = logging.getLogger(__name__)

PROBE_REGION_BYTES = 1 << 16
PROBE_BYTES = 64


class Worker(worker_pb2_grpc.WorkerServicer, ABC):
    role: ClassVar[worker_pb2.Role.ValueType]
    service_file: ClassVar[FileDescriptor]

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        host = advertised_host(settings)
        check_reachable(host, settings)
        ports = parse_ports(settings.transport_ports) if settings.transport_ports else None
        self._network = Network(settings.host, host, ports)
        self.rpc = RpcServer(settings.host, settings.port)
        self.info = WorkerInfo(
            id=settings.worker_id or "",
            incarnation=uuid.uuid4().hex,
            role=self.role,
            address=join_address(host, self.rpc.port),
            protocol_version=PROTOCOL_VERSION,
            served_model_name=settings.model_name,
            revision=settings.revision,
            pid=os.getpid(),
            num_threads=settings.num_threads or this_machine().num_threads,
        )
        self.status = WorkerStatus(state=worker_pb2.WORKER_STATE_STARTING)
        """The state and counters. `record` adds what the engine knows."""
        self.fallbacks: Counter[str] = Counter()
        self.registration = Registration(settings.bootstrap, self.record)
        self._loaded = False

    @abstractmethod
    async def serve(self) -> None:
        """The role's own work, from when the model is loaded. It calls `become_ready`."""

    def pairings(self) -> list[Pairing]:
        return []

    async def run(self) -> None:
        try:
            # Registering first tells peers that it is on its way, before they give up.
            await together(self.registration.run(), self._load_and_serve())
        finally:
            await self.rpc.stop()

    async def _load_and_serve(self) -> None:
        self.info.MergeFrom(await asyncio.to_thread(self._load))
        self._loaded = True
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self.rpc.server)
        await self.rpc.start(self.service_file, worker_pb2.DESCRIPTOR, serving=False)
        await together(self.engine.run(), self.serve())

    def _load(self) -> WorkerInfo:
        settings = self._settings
        transport_names = candidates(settings.transport, self.fallbacks)
        kernels = build.choose_kernels(settings, self.info.num_threads, self.fallbacks)
        folder, spec = fetch(settings.model)
        model_fingerprint = fingerprint(folder)
        self.vocab_size = spec.config.vocab_size
        self.geometry = build.choose_geometry(settings, spec, kernels)
        loaded = build.load(settings, folder, spec, kernels, self.geometry)
        self.engine = Engine(
            Scheduler(self.geometry, loaded.limits),
            loaded.runner.run,
            settings.queue_timeout_s,
            self.registration.touch,
        )
        self.probe = allocate_bytes(PROBE_REGION_BYTES, kernels.device)
        """The region after the cache groups', for the handshake's test read."""
        memory = [*loaded.runner.pool.regions, self.probe]
        self.transports = Transports(transport_names, memory, self._network, self.fallbacks)
        return WorkerInfo(
            fingerprint=model_fingerprint,
            context_length=loaded.context_length,
            transports=self.transports.names,
            geometries=[self.geometry.to_proto()],
            kernels=kernels.name,
        )

    async def become_ready(self) -> None:
        await self.enter(worker_pb2.WORKER_STATE_READY)
        log.info(
            "ready on %s: kernels %s, threads %d, transport %s, %d pages of %d tokens",
            self.info.address,
            self.info.kernels,
            self.info.num_threads,
            self.transports.names[0],
            self.engine.scheduler.limits.num_pages,
            self.geometry.page_size,
        )

    async def enter(self, state: worker_pb2.WorkerState.ValueType) -> None:
        self.status.state = state
        self.registration.touch()
        await self.rpc.set_serving(state == worker_pb2.WORKER_STATE_READY)

    def record(self) -> WorkerRecord:
        record = WorkerRecord(info=self.info, status=self.status)
        if self._loaded:
            scheduler, status = self.engine.scheduler, record.status
            status.requests_active = len(scheduler.waiting) + len(scheduler.admitted)
            status.prompt_tokens_pending = scheduler.prompt_tokens_pending
            status.prompt_tokens_computed = self.engine.prompt_tokens_computed
            for allocator in scheduler.allocators:
                status.pages_total += allocator.total
                status.pages_in_use += allocator.in_use
                status.pages_quarantined += allocator.quarantined
            status.fallbacks.update(self.fallbacks)
            status.pairings.extend(self.pairings())
        return record

    async def Describe(
        self, request: worker_pb2.DescribeRequest, context: Context
    ) -> worker_pb2.DescribeResponse:
        return worker_pb2.DescribeResponse(worker=self.record())

    def check_meant(self, incarnation: str) -> None:
        """Refuses a call unless this worker is ready, and is the one that the caller means."""
        if incarnation not in ("", self.info.incarnation):
            raise RequestError(Code.UNAVAILABLE, "the worker has restarted")
        if self.status.state != worker_pb2.WORKER_STATE_READY:
            raise RequestError(Code.UNAVAILABLE, "the worker is not taking requests")

    def check_prompt(self, token_ids: Sequence[int], num_tokens: int) -> None:
        """Refuses a prompt that the model can't take, or `num_tokens` beyond the context."""
        if not token_ids:
            raise invalid("token_ids", "the prompt is empty")
        if (largest := max(token_ids)) >= self.vocab_size:
            raise invalid("token_ids", f"{largest} is outside the vocabulary of {self.vocab_size}")
        if num_tokens > self.info.context_length:
            raise invalid(
                "token_ids", f"{num_tokens} tokens exceed the context of {self.info.context_length}"
            )
