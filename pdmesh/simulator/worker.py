"""A simulated worker: the real engine core and scheduler, and what a router hears of them."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pdmesh.config.roles import role_of
from pdmesh.engine.executor.executor import Executor
from pdmesh.engine.interface import EngineContext
from pdmesh.engine.replica import BuiltinReplica
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.gateway.routing.router import Router
from pdmesh.kv_transfer.interface import TransferStats
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.membership.bootstrap_client import MIN_REPORT_INTERVAL_S
from pdmesh.membership.records import ROLES_BY_NAME
from pdmesh.membership.registry import RemoteWorker
from pdmesh.rpc.credentials import ClusterCredentials
from pdmesh.sampling.grammars import Grammars
from pdmesh.simulator.deployment import WorkerSpec
from pdmesh.simulator.host import WorkerCores
from pdmesh.tasks import together
from pdmesh.v1.worker_pb2 import (
    WORKER_STATE_READY,
    Pairing,
    WatchCacheResponse,
    WorkerInfo,
    WorkerState,
)
from pdmesh.worker.kv_events import KvEventPublisher
from pdmesh.worker.lifecycle import Lifecycle
from pdmesh.worker.status import StatusReporter

KERNELS = "simulated"
_INCARNATIONS = itertools.count()


def make_replica(spec: WorkerSpec, cores: WorkerCores, executor: Executor) -> BuiltinReplica:
    loaded = spec.costs.loaded
    replica = BuiltinReplica(
        0,
        spec.settings,
        Scheduler(loaded.geometries[0], spec.sizes.limits),
        executor,
        Grammars(Path(), loaded.vocab_size),  # No simulated request has a grammar.
        EngineContext(TransportConfig([], Network(), 0), Counter(), lambda: None),
    )
    replica.core.while_idle = cores.lending
    replica.core.speedup = cores.speedup
    return replica


class SimulatedWorker:
    """One incarnation. A change of role makes a new one, with the same replica and cores."""

    def __init__(
        self,
        spec: WorkerSpec,
        replica: BuiltinReplica,
        cores: WorkerCores,
        router: Router,
        pairings: Callable[[], list[Pairing]],
    ) -> None:
        """`pairings` has every prefill worker, for a decode worker to report."""
        self.spec = spec
        self.id = spec.id
        self.role = role_of(spec.settings)
        self.incarnation = str(next(_INCARNATIONS))
        self.replica = replica
        self.cores = cores
        self._router = router
        self._load_changed = asyncio.Event()
        replica.core.on_load_change = self._load_changed.set
        info = WorkerInfo(
            id=self.id,
            incarnation=self.incarnation,
            role=ROLES_BY_NAME[self.role],
            served_model_name=spec.settings.model_name,
            kernels=KERNELS,
            can_switch=True,
            context_length=spec.context_length,
            max_running_requests=spec.sizes.limits.max_running,
            geometries=[geometry.to_proto() for geometry in spec.costs.loaded.geometries],
        )
        self.lifecycle = Lifecycle(self.incarnation, self._report_record, _do_nothing)
        self.lifecycle.state = WORKER_STATE_READY
        self.status = StatusReporter(info, self.lifecycle, TransferStats(), Counter())
        self.status.include([replica], pairings if self.role == "decode" else list)
        self._remote = RemoteWorker(self.status.record(), ClusterCredentials())
        self._remote.is_reachable = True

    @property
    def is_ready(self) -> bool:
        return self.lifecycle.state == WORKER_STATE_READY

    def _report_record(self) -> None:
        self._remote.update_record(self.status.record())
        self._router.on_worker(self.incarnation, self._remote)

    async def report(self, renewal_s: float) -> None:
        """Tells the router of its load and its cache until it is cancelled, and then leaves."""
        state = self._router.workers[self.incarnation]
        index = self._router.prefix_index

        async def on_cache_change(changes: WatchCacheResponse) -> None:
            index.update(state.replicas[0], changes.added, changes.removed)

        jobs = [self._report_loads(renewal_s)]
        if self._router.follows_caches:
            jobs.append(KvEventPublisher([self.replica]).stream(on_cache_change))
        try:
            await together(*jobs)
        finally:
            index.forget(state)
            self._router.on_worker(self.incarnation, None)

    async def _report_loads(self, renewal_s: float) -> NoReturn:
        """A load is reported when it changes, and with each renewal of the lease."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(renewal_s):
                    await self._load_changed.wait()
            self._load_changed.clear()
            status = self.status.load()
            self._remote.loads = status.replicas
            self._remote.work = status.work
            self._router.on_worker(self.incarnation, self._remote)
            await asyncio.sleep(MIN_REPORT_INTERVAL_S)


async def _do_nothing(state: WorkerState.ValueType) -> None:
    """A simulated worker has no server whose health would follow its state."""
