"""A worker's life: start its ranks, hold a lease, and run an engine for each replica."""

import asyncio
import itertools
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
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.scheduler import Scheduler
from pdmesh.errors import Code, RequestError, invalid
from pdmesh.handoff.negotiation import PROTOCOL_VERSION
from pdmesh.launch.cores import this_machine
from pdmesh.launch.watchdog import watch_steps
from pdmesh.models.families import fetch
from pdmesh.rpc.access import Access
from pdmesh.rpc.addresses import advertised_host, check_reachable
from pdmesh.rpc.membership import Registration
from pdmesh.rpc.server import RpcServer
from pdmesh.rpc.status import Context, abort
from pdmesh.tasks import together, until
from pdmesh.transport.available import candidates, check_rdma
from pdmesh.transport.base import Network, Wiring
from pdmesh.v1 import worker_pb2, worker_pb2_grpc
from pdmesh.v1.worker_pb2 import Pairing, TransferPolicy, WorkerInfo, WorkerRecord, WorkerStatus
from pdmesh.worker import lanes
from pdmesh.worker.cache_feed import CacheFeed
from pdmesh.worker.lanes import Lane
from pdmesh.worker.life import Life
from pdmesh.worker.ranks import ChildRank, LocalRank, Rank, results
from pdmesh.worker.receiving import Totals
from pdmesh.worker.replica import Replica
from pdmesh.worker.shard import Shard

log = logging.getLogger(__name__)

FLUSH_GRACE_S = 2.0
"""For the last messages of finished calls to leave."""
STAGING = {
    "auto": worker_pb2.STAGING_UNSPECIFIED,
    "always": worker_pb2.STAGING_ALWAYS,
    "never": worker_pb2.STAGING_NEVER,
}


class Worker(worker_pb2_grpc.WorkerServicer, ABC):
    role: ClassVar[worker_pb2.Role.ValueType]
    service_file: ClassVar[FileDescriptor]

    def __init__(self, settings: WorkerSettings) -> None:
        threads = settings.num_threads or this_machine().num_threads
        self._settings = settings = settings.model_copy(update={"num_threads": threads})
        self.fallbacks: Counter[str] = Counter()
        host = advertised_host(settings)
        check_reachable(host, settings)
        ports = parse_ports(settings.transport_ports) if settings.transport_ports else None
        transports = candidates(settings.transport, self.fallbacks)
        check_rdma(settings, transports)
        self.access = Access.of(settings, settings.bootstrap)
        network = Network(settings.host, host, ports, access=self.access)
        self._wiring = Wiring(transports, network, settings.staging_buffer_mb << 20)
        self._shard = Shard(settings, 0, self.fallbacks)
        self.is_on_cpu = self._shard.kernels.device.type == "cpu"
        self.rpc = RpcServer.inside(settings.host, settings.port, self.access)
        self.info = WorkerInfo(
            id=settings.worker_id or "",
            incarnation=uuid.uuid4().hex,
            role=self.role,
            address=join_address(host, self.rpc.port),
            protocol_version=PROTOCOL_VERSION,
            served_model_name=settings.model_name,
            revision=settings.revision,
            pid=os.getpid(),
            kernels=self._shard.kernels.name,
            num_threads=threads,
            num_replicas=settings.data_parallel_size,
            policy=TransferPolicy(
                refuse_conversion=settings.kv_conversion == "refuse",
                staging=STAGING[settings.kv_staging],
                staging_bytes=self._wiring.staging_bytes,
                checksums=settings.kv_checksum,
            ),
        )
        self.status = WorkerStatus(state=worker_pb2.WORKER_STATE_STARTING)
        """The state and counters. `load` adds what the engine knows."""
        self.received = Totals()
        self.registration = Registration(settings.bootstrap, self.access, self.record, self.load)
        self.life = Life()
        self.lanes: list[Lane] = []
        self._turns = itertools.count()

    @abstractmethod
    async def serve(self) -> None:
        """The role's own work, from when the model is loaded. It calls `become_ready`."""

    def pairings(self) -> list[Pairing]:
        return []

    async def run(self, drain: asyncio.Event | None = None) -> None:
        """Returns once it has drained."""
        self.life.drain = drain or self.life.drain
        settings, factory = self._settings, f"{Shard.__module__}:Shard"
        children, nodes = [], []
        for index in range(1, settings.ranks_on_a_node):
            children.append(ChildRank(f"{self.info.id}/rank-{index}", settings.log_format))
            await children[-1].start(settings.log_level, factory, settings, index, Counter[str]())
        if settings.num_nodes > 1:
            from pdmesh.worker.ray_ranks import start_nodes

            nodes = await start_nodes(settings, factory)
        try:
            # Registering first tells peers that it is on its way, before they give up.
            await until(
                self._drain(),
                self.registration.run(),
                self._load_and_serve([*children, *(r for node in nodes for r in node.ranks)]),
                *(child.run() for child in children),
                *(node.run() for node in nodes),
            )
        finally:
            await self.rpc.stop()
        if self.life.exit_error:
            raise self.life.exit_error

    async def _drain(self) -> None:
        """A handoff's call lasts until its last read, so memory outlives the reads that count."""
        await self.life.drain.wait()
        if self.status.state == worker_pb2.WORKER_STATE_STARTING:
            return
        log.info("draining, with %d requests under way", self.life.num_calls)
        await self.enter(worker_pb2.WORKER_STATE_DRAINING)
        await self.life.finish_calls(self._settings.drain_timeout_s)
        await self.rpc.stop(FLUSH_GRACE_S)
        log.info("drained")

    async def _load_and_serve(self, children: Sequence[Rank]) -> None:
        await self._load(children)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self.rpc.server)
        await self.rpc.start(self.service_file, worker_pb2.DESCRIPTOR, serving=False)
        timeout_s = self._settings.watchdog_timeout_s
        await together(
            self.serve(),
            *lanes.step_loops(self.lanes, self._replicas_in_step),
            *(watch_steps(lane.engine, timeout_s) for lane in self.lanes),
        )

    async def _load(self, children: Sequence[Rank]) -> None:
        settings = self._settings
        folder, spec = await asyncio.to_thread(fetch, settings.model, settings.model_overrides)
        model_fingerprint = await asyncio.to_thread(fingerprint, folder, settings.model_overrides)
        model_fingerprint.weight_dtype = settings.weight_dtype.removeprefix("auto")
        spec, ranks = build.choose_spec(settings, spec), [LocalRank(self._shard), *children]
        geometries, sizes = await lanes.load_ranks(settings, folder, spec, self._shard, ranks)
        limits, size = sizes.limits, len(geometries)
        working = await results(
            rank.call("open", limits.pool_pages, self._wiring) for rank in ranks
        )

        self.vocab_size = spec.config.vocab_size
        self._replicas_in_step = build.replicas_in_step(settings, spec)
        for index, start in enumerate(range(0, len(ranks), size)):
            replica = Replica(index, ranks[start : start + size], self._wiring.staging_bytes)
            scheduler = Scheduler(geometries[0], limits)
            engine = lanes.make_engine(settings, scheduler, self.registration.touch, self.is_on_cpu)
            self.lanes.append(Lane(replica, engine))
        lanes.share_cores(settings, self._shard.kernels, self.lanes[0].engine)
        self._cache_feed = CacheFeed([lane.engine.scheduler.allocators[0] for lane in self.lanes])
        offered = [name for name in working[0] if all(name in names for names in working)]
        self.info.MergeFrom(
            WorkerInfo(
                fingerprint=model_fingerprint,
                context_length=min(build.choose_context(settings, spec), sizes.kv_tokens),
                max_running_requests=limits.max_running * len(self.lanes),
                transports=["fake"] if settings.transport == "fake" else offered,
                geometries=[geometry.to_proto() for geometry in geometries],
            )
        )
        self.registration.revise()

    def lane(self, replica: int | None) -> Lane:
        """That replica's, or the least loaded. Equals take turns."""
        if replica is not None:
            if replica >= len(self.lanes):
                raise invalid("replica", f"is {replica}, and there are {len(self.lanes)}")
            return self.lanes[replica]
        first = next(self._turns) % len(self.lanes)
        return min(self.lanes[first:] + self.lanes[:first], key=lambda x: x.engine.num_requests)

    async def become_ready(self) -> None:
        await self.enter(worker_pb2.WORKER_STATE_READY)
        settings = self._settings
        log.info(
            "ready on %s: kernels %s, threads %d, ranks %dx%d, transport %s",
            self.info.address,
            self.info.kernels,
            self.info.num_threads,
            len(self.lanes),
            settings.ranks_per_replica,
            self.info.transports[0],
        )

    async def enter(self, state: worker_pb2.WorkerState.ValueType) -> None:
        self.status.state = state
        self.note_change()
        await self.rpc.set_serving(state == worker_pb2.WORKER_STATE_READY)

    def note_change(self) -> None:
        """Its state or its pairings have changed."""
        self.status.epoch += 1
        self.registration.revise()
        self.life.note_change()

    def load(self) -> WorkerStatus:
        status = lanes.report(self.lanes)
        status.MergeFrom(self.status)
        status.kv_bytes_received = self.received.num_bytes
        status.fallbacks.update(self.fallbacks)
        return status

    def record(self) -> WorkerRecord:
        record = WorkerRecord(info=self.info, status=self.load())
        record.status.pairings.extend(self.pairings())
        return record

    async def Describe(
        self, request: worker_pb2.DescribeRequest, context: Context
    ) -> worker_pb2.DescribeResponse:
        return worker_pb2.DescribeResponse(worker=self.record())

    async def WatchCache(self, request: worker_pb2.WatchCacheRequest, context: Context) -> None:  # type: ignore[override]
        await until(self.life.ended.wait(), self._cache_feed.watch(context.write))

    async def WatchState(self, request: worker_pb2.WatchStateRequest, context: Context) -> None:  # type: ignore[override]
        if request.incarnation not in ("", self.info.incarnation):
            await abort(context, RequestError(Code.UNAVAILABLE, "the worker has restarted"))
        await self.life.follow(
            lambda: context.write(worker_pb2.WatchStateResponse(worker=self.record()))
        )

    async def ListRequests(
        self, request: worker_pb2.ListRequestsRequest, context: Context
    ) -> worker_pb2.ListRequestsResponse:
        found = lanes.requests(self.lanes)
        return worker_pb2.ListRequestsResponse(
            requests=[each for each in found if request.request_id in ("", each.request_id)]
        )

    async def Drain(
        self, request: worker_pb2.DrainRequest, context: Context
    ) -> worker_pb2.DrainResponse:
        self.life.drain.set()
        return worker_pb2.DrainResponse(requests_active=self.life.num_calls)

    async def FlushCache(
        self, request: worker_pb2.FlushCacheRequest, context: Context
    ) -> worker_pb2.FlushCacheResponse:
        freed = 0
        for lane in self.lanes:
            for allocator in lane.engine.scheduler.allocators:
                freed += allocator.cached
                allocator.flush()
        self.registration.touch()
        return worker_pb2.FlushCacheResponse(pages_freed=freed)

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

    async def prepare_sampling(self, sampling: Sampling, lane: Lane) -> None:
        """Refuses what would otherwise fail in the middle of a step."""
        if (largest := max(sampling.logit_bias, default=0)) >= self.vocab_size:
            raise invalid("logit_bias", f"{largest} is outside the vocabulary of {self.vocab_size}")
        if sampling.grammar and (
            error := await lane.replica.ranks[0].call("grammars.prepare", sampling.grammar)
        ):
            raise invalid("grammar", error)
