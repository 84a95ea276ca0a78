"""`role_balancing=auto`: shows the policy one model's workers, and carries out its decisions."""

import asyncio
import logging
import time
from typing import NoReturn

from prometheus_client import Gauge

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import Code, RequestError

from ..routing.router import Router
from ..routing.workers import WorkerState
from .demand import WorkerLoad
from .lock import ChangeLock
from .policy import BalancingPolicy, Decision
from .switching import switch_role

log = logging.getLogger(__name__)

LONGEST_INTERVAL_S = 1.0
INTERVALS_IN_A_WINDOW = 10
SHORTEST_INTERVAL_S = 0.05


class Balancer:
    """Every gateway may run one. They see the same loads, and the first to take the lock acts."""

    def __init__(
        self, settings: GatewaySettings, router: Router, lock: ChangeLock, wanted_workers: Gauge
    ) -> None:
        self._router = router
        self._lock = lock
        self._wanted_workers = wanted_workers
        self._policy = BalancingPolicy(settings)
        self._interval_s = interval_s(settings)

    async def run(self) -> NoReturn:
        switching: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(self._interval_s)
                workers = {
                    each.id: each for each in self._router.workers.values() if each.is_usable
                }
                # While the bootstrap is away there are no loads, and no worker could switch.
                if not all(worker.remote.loads for worker in workers.values()):
                    continue
                decision = self._policy.update(
                    time.monotonic(), list(map(load_of, workers.values()))
                )
                for role, count in self._policy.wanted.items():
                    self._wanted_workers.labels(self._router.model_name, role).set(count)
                if decision and self._is_settled() and (switching is None or switching.done()):
                    switching = tasks.create_task(self._switch(decision, workers))

    def _is_settled(self) -> bool:
        """A worker that is switching, or the mesh that is starting, may bring what is lacking."""
        router = self._router
        is_switching = any(worker.is_switching for worker in router.workers.values())
        return not (is_switching or router.why_still_starting())

    async def _switch(self, decision: Decision, workers: dict[str, WorkerState]) -> None:
        incarnations = {worker.incarnation for worker in workers.values()}
        worker = workers[decision.worker_id]
        try:
            await switch_role(self._router, self._lock, worker, decision.reason, incarnations)
        except RequestError as error:
            if error.code is not Code.ABORTED:  # Otherwise another gateway has acted.
                log.warning(
                    "%s should be %s, because %s, but %s",
                    worker.id,
                    decision.role,
                    decision.reason,
                    error,
                )
                self._policy.postpone(time.monotonic())


def interval_s(settings: GatewaySettings) -> float:
    """Returns the time between two looks at the loads."""
    part_s = settings.balancing_window_s / INTERVALS_IN_A_WINDOW
    return min(max(part_s, SHORTEST_INTERVAL_S), LONGEST_INTERVAL_S)


def load_of(worker: WorkerState) -> WorkerLoad:
    replicas = worker.remote.loads
    return WorkerLoad(
        id=worker.id,
        role=worker.role,
        work=worker.remote.work,
        prompt_tokens_pending=sum(replica.prompt_tokens_pending for replica in replicas),
        num_requests=sum(replica.requests_active for replica in replicas),
        num_replicas=len(replicas),
        can_switch=worker.info.can_switch,
    )
