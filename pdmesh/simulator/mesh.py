"""A simulated mesh: the real router, over workers whose steps take virtual time."""

import asyncio
import gc
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import NoReturn, TypeVar

from pdmesh.bench.load import Timing
from pdmesh.config.roles import WORKER_ROLES
from pdmesh.engine.loop import run_step_loop
from pdmesh.errors import Code, RequestError
from pdmesh.gateway.admission import HANDOVER_INTERVAL_S, POLL_S
from pdmesh.gateway.control import balancer
from pdmesh.gateway.control.policy import BalancingPolicy
from pdmesh.gateway.routing.router import Router
from pdmesh.membership.records import ROLES_BY_NAME
from pdmesh.runtime.process import GC_THRESHOLDS
from pdmesh.simulator.clock import run_virtually
from pdmesh.simulator.deployment import Deployment, WorkerSpec
from pdmesh.simulator.executor import TimedExecutor
from pdmesh.simulator.handoff import Handoffs
from pdmesh.simulator.host import Host, WorkerCores
from pdmesh.simulator.step_model import StepShape
from pdmesh.simulator.stream import SimulatedStream, StreamContext
from pdmesh.simulator.worker import SimulatedWorker, make_replica
from pdmesh.tasks import until
from pdmesh.v1.worker_pb2 import Pairing
from pdmesh.worker.lifecycle import Switch

log = logging.getLogger(__name__)

Result = TypeVar("Result")

REJOIN_S = 0.2
"""A worker that has changed its role is taken to need this long to register and shake hands."""


@dataclass(eq=False)
class SimulatedAnswer:
    input_len: int
    timing: Timing
    """Its arrivals grow as the tokens come."""
    error: RequestError | None = None
    num_moves: int = 0
    """How often it left a worker that was switching."""
    has_ended: bool = False


@dataclass(frozen=True)
class RoleSwitch:
    started_s: float
    ended_s: float
    worker_id: str
    role: str
    reason: str


class SimulatedMesh:
    """Get one from `simulate`. Times are those of the running loop, which starts at zero."""

    def __init__(self, deployment: Deployment, tasks: asyncio.TaskGroup) -> None:
        self.deployment = deployment
        self.router = Router(deployment.gateway, tokenizer_digest="")
        self.workers: dict[str, SimulatedWorker] = {}
        """Each worker's latest incarnation, by its id."""
        self.answers: list[SimulatedAnswer] = []
        """Every request so far, oldest first."""
        self.switches: list[RoleSwitch] = []
        self._tasks = tasks
        self._costs = deployment.costs.requests
        self._clock = asyncio.get_running_loop().time
        self._streams: dict[SimulatedStream, SimulatedAnswer] = {}
        self._background: list[asyncio.Task[None]] = []
        self._reporting: dict[SimulatedWorker, asyncio.Task[None]] = {}
        self._by_incarnation: dict[str, SimulatedWorker] = {}
        self._context = StreamContext(
            deployment.gateway,
            self._costs,
            self.router,
            self._by_incarnation,
            Handoffs(self._costs),
        )
        num_cores = deployment.costs.machine.num_threads
        self._gateway_host = Host(num_cores)
        for spec in deployment.workers:
            self._start(spec, self._gateway_host if deployment.is_one_machine else Host(num_cores))
        for worker in self.workers.values():
            if lender_id := worker.spec.lender_id:
                worker.cores.lender = self.workers[lender_id].cores
        self._announce()
        if deployment.gateway.role_balancing == "auto":
            self._background.append(tasks.create_task(self._balance()))

    def _start(self, spec: WorkerSpec, host: Host) -> None:
        cores = WorkerCores(host, spec.costs, spec.settings.num_threads or 1)
        executor = TimedExecutor(spec.costs.loaded, partial(self._start_step, cores))
        replica = make_replica(spec, cores, executor)
        steps = run_step_loop([replica.core], executor.run_steps, self._clock)
        self._background.append(self._tasks.create_task(steps))
        self._join(SimulatedWorker(spec, replica, cores, self.router, self._pairings))

    def _join(self, worker: SimulatedWorker) -> None:
        self.workers[worker.id] = worker
        self._by_incarnation[worker.incarnation] = worker
        renewal_s = self.deployment.plan.bootstrap.lease_s / 2
        self._reporting[worker] = self._tasks.create_task(worker.report(renewal_s))

    def _pairings(self) -> list[Pairing]:
        return [
            Pairing(prefill_incarnation=worker.incarnation, transport="simulated")
            for worker in self._reporting
            if worker.role == "prefill"
        ]

    def _announce(self) -> None:
        for worker in self._reporting:
            worker.lifecycle.note_change()

    def _start_step(
        self, cores: WorkerCores, shape: StepShape, on_end: Callable[[], object]
    ) -> None:
        costs = self._costs
        cores.run(shape, costs.decode.step.at(shape.decode_rows), on_end)
        if shape.decode_rows and self.deployment.is_one_machine:
            self._gateway_host.spend(costs.front_end.step.at(shape.decode_rows))

    def stop(self) -> None:
        for task in (*self._background, *self._reporting.values()):
            task.cancel()

    async def generate(self, prompt: list[int], output_len: int) -> SimulatedAnswer:
        """Returns when the answer has ended. If the request failed, the answer has the error."""
        timing = Timing(self._clock(), [], output_len)
        answer = SimulatedAnswer(len(prompt), timing)
        request_id = str(len(self.answers))
        self.answers.append(answer)
        stream = SimulatedStream(self._context, request_id, prompt, output_len, timing.arrivals)
        try:
            if len(self._streams) >= self.router.num_places():
                message = f"{len(self._streams)} requests are running or waiting at the gateway"
                raise RequestError(Code.OVERLOADED, f"{message} (max_queued_requests)")
            self._streams[stream] = answer
            self._gateway_host.spend(self._costs.front_end.request_s)
            await asyncio.sleep(self._costs.latency.at(len(prompt)))
            await stream.run()
        except RequestError as error:
            answer.error = error.with_traceback(None)
        finally:
            self._streams.pop(stream, None)
            answer.has_ended = True
        return answer

    async def switch(self, worker_id: str, role: str, reason: str = "") -> None:
        """Returns once the worker serves in this role.

        It takes no new requests meanwhile. Its streams move to other workers that have room,
        where their tokens so far become prompts. So do the prompts that wait for it.
        """
        worker = self.workers[worker_id]
        if role not in WORKER_ROLES:
            raise ValueError(f"the role must be prefill or decode, and is {role!r}")
        if not worker.is_ready:
            raise ValueError(f"{worker_id} is already changing its role")
        if worker.role == role:
            return
        started_s = self._clock()
        spec = self.deployment.in_role(worker.spec, role)
        worker.lifecycle.drain_and_switch(Switch(ROLES_BY_NAME[role], spec.settings, reason))
        await until(worker.lifecycle.drain(math.inf), self._move_streams(worker))
        self._reporting.pop(worker).cancel()
        del self._by_incarnation[worker.incarnation]
        await asyncio.sleep(REJOIN_S)
        await worker.replica.take_role(spec.settings)
        self._join(SimulatedWorker(spec, worker.replica, worker.cores, self.router, self._pairings))
        self._announce()
        self.switches.append(RoleSwitch(started_s, self._clock(), worker_id, role, reason))

    async def _move_streams(self, worker: SimulatedWorker) -> NoReturn:
        while True:
            await asyncio.sleep(POLL_S)
            for stream, answer in list(self._streams.items()):
                if stream.move_from(worker):
                    answer.num_moves += 1
                    await asyncio.sleep(HANDOVER_INTERVAL_S)

    async def _balance(self) -> NoReturn:
        """Does what a gateway's `Balancer` does, with the same policy and the same loads."""
        settings = self.deployment.gateway
        policy = BalancingPolicy(settings)
        async with asyncio.TaskGroup() as switching:
            while True:
                await asyncio.sleep(balancer.interval_s(settings))
                usable = [each for each in self.router.workers.values() if each.is_usable]
                decision = policy.update(self._clock(), list(map(balancer.load_of, usable)))
                if decision and len(usable) == len(self.workers):
                    log.info(
                        "at %.0f s, switching %s to %s, because %s",
                        self._clock(),
                        *astuple(decision),
                    )
                    switching.create_task(self.switch(*astuple(decision)))


def simulate(deployment: Deployment, load: Callable[[SimulatedMesh], Awaitable[Result]]) -> Result:
    """Runs `load` against a new mesh, on a virtual clock."""

    async def main() -> Result:
        async with asyncio.TaskGroup() as tasks:
            mesh = SimulatedMesh(deployment, tasks)
            running = asyncio.ensure_future(load(mesh))
            await asyncio.wait([running])
            mesh.stop()
        return running.result()

    thresholds = gc.get_threshold()
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        return run_virtually(main())
    finally:
        gc.set_threshold(*thresholds)
