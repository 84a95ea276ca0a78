"""Changes one worker's role."""

import logging
from collections.abc import Collection, Set

import grpc

from pdmesh.config.roles import other_role
from pdmesh.errors import Code, RequestError
from pdmesh.kv_transfer.protocol.pairings import are_peers
from pdmesh.membership.records import ROLES_BY_NAME
from pdmesh.rpc.status import request_error_of
from pdmesh.v1.worker_pb2 import SwitchRoleRequest
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from ..routing.router import Router
from ..routing.workers import WorkerState
from .checks import confirm_ready, why_needed, why_not_switchable
from .lock import ChangeLock
from .waiting import is_serving, wait_for

log = logging.getLogger(__name__)

CALL_TIMEOUT_S = 10.0
RETURN_TIMEOUT_S = 60.0
"""A worker that has drained has this long to register and pair in its new role."""


async def switch_role(
    router: Router,
    lock: ChangeLock,
    worker: WorkerState,
    reason: str,
    only_among: Set[str] | None = None,
) -> None:
    """Returns once the worker serves the other role, or raises RequestError.

    With `only_among`, nothing happens unless exactly these incarnations are still ready.
    """
    role = other_role(worker.role)
    async with lock.held(router.model_name):
        ready = await confirm_ready(router)
        if only_among is not None and only_among != {each.incarnation for each in ready}:
            raise RequestError(Code.ABORTED, "the workers have changed since the decision")
        if worker not in ready:
            raise RequestError(Code.UNAVAILABLE, f"{worker.id} is not ready")
        if why_not := why_needed(router, ready, [worker]):
            raise RequestError(Code.INVALID, f"{worker.id} can't switch: then {why_not}")
        if why_not := why_not_switchable(worker, ready):
            raise RequestError(Code.INVALID, f"{worker.id} can't switch: {why_not}")
        log.info("switching %s to %s, because %s", worker.id, role, reason)
        await _ask_to_switch(worker, role, reason, ready)
    await wait_for(lambda: worker.incarnation not in router.workers, f"{worker.id} to drain")
    await wait_for(
        lambda: is_serving(router, worker.id, role),
        f"{worker.id} to serve as {role}; see its log",
        RETURN_TIMEOUT_S,
    )


async def _ask_to_switch(
    worker: WorkerState, role: str, reason: str, ready: Collection[WorkerState]
) -> None:
    """The worker takes the new role's settings from one that has that role."""
    examples = (each for each in ready if each.role == role and are_peers(worker.info, each.info))
    request = SwitchRoleRequest(
        incarnation=worker.incarnation,
        role=ROLES_BY_NAME[role],
        role_settings=next((each.info.role_settings for each in examples), ""),
        reason=reason,
    )
    try:
        with worker.remote.in_use() as channel:
            await WorkerStub(channel).SwitchRole(request, timeout=CALL_TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        refusal = request_error_of(error)
        code = refusal.code if refusal else Code.UNAVAILABLE
        raise RequestError(code, f"{worker.id} can't switch: {error.details()}") from None
