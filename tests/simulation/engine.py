"""The simulated engine: the real scheduler and engine core, on a rank that has no tensors."""

import asyncio
from dataclasses import replace
from pathlib import Path

from pdmesh.engine.interface import LoadedModel
from pdmesh.engine.replica import BuiltinReplica, run_replicas
from pdmesh.engine.scheduler.limits import SchedulerLimits
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.sampling.grammars import Grammars
from pdmesh.v1.worker_pb2 import ModelFingerprint
from tests.simulation.rank import VOCAB_SIZE, SimulatedRank

CONTEXT_LENGTH = 64


class SimulatedEngine:
    """It implements `Engine`, so a worker hosts it as it would any other."""

    kernels = "none"

    def __init__(self, world, staging_bytes, settings, context):
        self._world = world
        self._settings = settings
        transport_config = replace(context.transport_config, staging_bytes=staging_bytes)
        self._context = replace(context, transport_config=transport_config)

    async def start(self):
        """Its one rank is in the worker's own process."""

    async def run(self, loaded):
        settings = self._settings
        await asyncio.sleep(self._world.random.random() * 0.3)
        groups = (CacheGroup(1, 1, 8, 8),)
        geometry = Geometry(settings.page_size, Layout.NHD, KvDtype.FLOAT32, groups)
        limits = SchedulerLimits(
            pool_pages=(settings.max_total_tokens // settings.page_size,),
            chunk_tokens=settings.chunked_prefill_size,
            max_running=settings.max_running_requests,
            max_waiting=64,
            max_receiving=3,
            extra_slots=2,
            prefix_cache=settings.prefix_cache,
            max_draft_tokens=settings.max_draft_tokens,
        )
        scheduler = Scheduler(geometry, limits)
        rank = SimulatedRank(self._world, scheduler)
        grammars = Grammars(Path(), VOCAB_SIZE)  # No simulated request has a grammar.
        replicas = [BuiltinReplica(0, settings, scheduler, rank, grammars, self._context)]
        model = LoadedModel(
            fingerprint=ModelFingerprint(weights="the same"),
            vocab_size=VOCAB_SIZE,
            context_length=CONTEXT_LENGTH,
            max_running_requests=limits.max_running,
            geometries=[geometry],
            transports=["grpc"],
            replicas=replicas,
        )
        loaded.set_result(model)
        await run_replicas(replicas, settings.watchdog_timeout_s)
