"""Drains workers so that they stay gone, whoever started them."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

import grpc

from pdmesh.errors import Code, RequestError
from pdmesh.launch.control import Command, SupervisorClient
from pdmesh.v1.worker_pb2 import WORKER_STATE_STARTING, DrainRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from ..routing.router import Router
from ..routing.workers import WorkerState
from .waiting import POLL_S, wait_for

CALL_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Member:
    """A worker that the router knows, or that `up` keeps, or both."""

    id: str
    role: str
    worker: WorkerState | None
    """It is None while `up` waits to restart the worker, and until that has registered."""
    is_supervised: bool


async def begin_removal(member: Member, supervisor: SupervisorClient | None) -> None:
    """The supervisor removes its own workers, so that not even a crash brings one back."""
    if supervisor and member.is_supervised:
        await supervisor.ask(Command(action="remove", worker_id=member.id))
    elif worker := member.worker:
        if worker.status.state == WORKER_STATE_STARTING:
            raise RequestError(Code.UNAVAILABLE, f"{member.id} is starting; send it SIGTERM")
        try:
            with worker.remote.in_use() as channel:
                await WorkerStub(channel).Drain(DrainRequest(), timeout=CALL_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            message = f"{member.id} can't be drained: {error.details()}"
            raise RequestError(Code.UNAVAILABLE, message) from None


async def wait_until_gone(
    router: Router, members: Collection[Member], supervisor: SupervisorClient | None
) -> None:
    incarnations = {member.worker.incarnation for member in members if member.worker}
    names = ", ".join(member.id for member in members)
    await wait_for(lambda: incarnations.isdisjoint(router.workers), f"{names} to drain")
    # The supervisor kills a process that outlasts its drain, so this ends.
    supervised = {member.id for member in members if member.is_supervised}
    while supervisor and any(each.id in supervised for each in await supervisor.workers()):
        await asyncio.sleep(POLL_S)
