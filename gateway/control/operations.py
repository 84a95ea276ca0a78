"""The changes that an operator can ask for, over HTTP or gRPC. admin.proto defines each."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from pdmesh.errors import Code, RequestError, invalid
from pdmesh.launch.control import Command, SupervisorClient
from pdmesh.membership.records import ROLE_NAMES
from pdmesh.v1 import admin_pb2 as pb

from ..admission import Admission
from ..limits import MAX_QUOTED_CHARACTERS
from ..routing.router import Router
from ..routing.workers import WorkerState
from .checks import confirm_ready, why_needed
from .lock import ChangeLock
from .removal import Member, begin_removal, wait_until_gone
from .scaling import Scaling, check_counts
from .switching import CALL_TIMEOUT_S, switch_role
from .waiting import wait_for

log = logging.getLogger(__name__)

Result = TypeVar("Result")

MAX_CHANGES = 64
"""At most this many changes are under way or waiting."""


class Operations:
    def __init__(
        self,
        routers: Sequence[Router],
        admission: Admission,
        lock: ChangeLock,
        supervisor: SupervisorClient | None,
        drain_timeout_s: float,
    ) -> None:
        self._routers = routers
        self._admission = admission
        self._lock = lock
        self._supervisor = supervisor
        self._drain_timeout_s = drain_timeout_s
        self._changes: set[asyncio.Task[Any]] = set()

    async def scale(self, request: pb.ScaleRequest) -> pb.ScaleResponse:
        counts = {
            role: getattr(request, role) for role in ("prefill", "decode") if request.HasField(role)
        }
        check_counts(counts)
        router = self._router_named(request.model)
        scaling = Scaling(router, self._need_supervisor("scale"))

        async def scale() -> pb.ScaleResponse:
            async with self._lock.held(router.model_name):
                return await scaling.run(counts)

        return await self._to_its_end(scale())

    async def switch(self, request: pb.SwitchWorkerRequest) -> pb.SwitchWorkerResponse:
        if request.role not in ROLE_NAMES:
            raise invalid("role", "must be prefill or decode")
        router, worker = self._find(request.worker)
        if worker.mismatch:
            raise invalid("worker", f"this gateway doesn't use it: {worker.mismatch}")
        switches = worker.role != ROLE_NAMES[request.role]
        if not worker.is_usable:
            raise RequestError(Code.UNAVAILABLE, f"{worker.id} is not ready")
        if switches:
            await self._to_its_end(switch_role(router, self._lock, worker, "an operator asked"))
        return pb.SwitchWorkerResponse(worker=worker.id, switched=switches)

    async def drain(self, request: pb.DrainWorkerRequest) -> pb.DrainWorkerResponse:
        return pb.DrainWorkerResponse(worker=await self._to_its_end(self._drain(request.worker)))

    async def down(self, request: pb.DownRequest) -> pb.DownResponse:
        supervisor = self._need_supervisor("stop")

        async def stop() -> None:
            await self._admission.drain(self._drain_timeout_s)
            await supervisor.ask(Command(action="down"))

        await self._to_its_end(stop())
        return pb.DownResponse()

    async def _drain(self, name: str) -> str:
        supervisor = self._supervisor
        supervised = {each.id: each for each in await supervisor.workers()} if supervisor else {}
        if name in supervised and not self._matching(name):  # `up` is about to restart it.
            router = self._router_named(supervised[name].model)
            member = Member(name, supervised[name].role, None, True)
            await begin_removal(member, supervisor)
        else:
            router, worker = self._find(name)
            is_supervised = worker.id in supervised and len(self._matching(worker.id)) == 1
            member = Member(worker.id, worker.role, worker, is_supervised)
            await self._begin_drain(router, worker, member)
        await wait_until_gone(router, [member], supervisor)
        return member.id

    async def _begin_drain(self, router: Router, worker: WorkerState, member: Member) -> None:
        async with self._lock.held(router.model_name):
            ready = await confirm_ready(router)
            if why_not := why_needed(router, ready, [worker]):
                message = f"without {worker.id}, {why_not}; `pdmesh down` stops a whole mesh"
                raise RequestError(Code.INVALID, message)
            log.info("draining %s, because an operator asked", worker.id)
            await begin_removal(member, self._supervisor)
            if worker in ready:  # The next change must not count on this worker.
                await wait_for(
                    lambda: not worker.is_usable or worker.incarnation not in router.workers,
                    f"{worker.id} to begin its drain",
                    CALL_TIMEOUT_S,
                )

    async def _to_its_end(self, change: Coroutine[Any, Any, Result]) -> Result:
        """A change goes on if its caller leaves, since half of it could be worse than none."""
        if len(self._changes) >= MAX_CHANGES:
            change.close()
            raise RequestError(Code.OVERLOADED, f"{MAX_CHANGES} changes are already under way")
        task = asyncio.create_task(change)
        self._changes.add(task)
        task.add_done_callback(self._on_end)
        return await asyncio.shield(task)

    def _on_end(self, task: asyncio.Task[Any]) -> None:
        self._changes.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("a change to the mesh was not made: %s", error)

    def _need_supervisor(self, verb: str) -> SupervisorClient:
        if self._supervisor is None:
            raise RequestError(
                Code.INVALID,
                f"only the gateway that `pdmesh up` started can {verb} a mesh; elsewhere, use what "
                "started the workers",
            )
        return self._supervisor

    def _router_named(self, model_name: str) -> Router:
        if not model_name and len(self._routers) == 1:
            return self._routers[0]
        for router in self._routers:
            if router.model_name == model_name:
                return router
        served = ", ".join(router.model_name for router in self._routers)
        raise invalid("model", f"must be one of {served}")

    def _matching(self, name: str) -> dict[str, tuple[Router, WorkerState]]:
        """Returns the workers with this id or address, by incarnation."""
        return {
            worker.incarnation: (router, worker)
            for router in self._routers
            for worker in router.workers.values()
            if name in (worker.id, worker.info.address)
        }

    def _find(self, name: str) -> tuple[Router, WorkerState]:
        found = list(self._matching(name).values())
        quoted = repr(name[:MAX_QUOTED_CHARACTERS])
        if not found:
            message = f"worker: no worker has the id or address {quoted}; see `pdmesh status`"
            raise RequestError(Code.NOT_FOUND, message, "worker")
        if len(found) > 1:
            addresses = ", ".join(worker.info.address for _, worker in found)
            raise invalid("worker", f"several are called {quoted}; give one of {addresses}")
        return found[0]
