"""Whether a mesh can spare a worker, and whether that worker could serve the other role."""

import asyncio
from collections.abc import Collection

import grpc

from pdmesh.kv_transfer.protocol import negotiation
from pdmesh.kv_transfer.protocol.mismatch import MismatchError
from pdmesh.kv_transfer.protocol.pairings import are_peers
from pdmesh.v1.worker_pb2 import WORKER_STATE_READY, WorkerInfo

from ..routing.router import Router
from ..routing.snapshot import RoutingSnapshot
from ..routing.workers import WorkerState

DESCRIBE_TIMEOUT_S = 2.0


async def confirm_ready(router: Router) -> list[WorkerState]:
    """Asks the usable workers themselves, since another gateway may have just drained one."""
    workers = [worker for worker in router.workers.values() if worker.is_usable]
    answers = await asyncio.gather(*map(_is_ready, workers))
    return [worker for worker, is_ready in zip(workers, answers, strict=True) if is_ready]


async def _is_ready(worker: WorkerState) -> bool:
    try:
        record = await worker.remote.describe(DESCRIBE_TIMEOUT_S)
    except grpc.RpcError:
        return False
    status = record.status
    return record.info.incarnation == worker.incarnation and status.state == WORKER_STATE_READY


def why_needed(
    router: Router, ready: Collection[WorkerState], leaving: Collection[WorkerState]
) -> str | None:
    """Returns why the model couldn't be served without `leaving`, if it can be with them."""
    if router.why_not_serving(RoutingSnapshot(ready)):
        return None
    return router.why_not_serving(RoutingSnapshot([w for w in ready if w not in leaving]))


def why_not_switchable(worker: WorkerState, ready: Collection[WorkerState]) -> str | None:
    """A worker must pair with at least one of those that have its present role, if any is left."""
    if worker.is_fake:
        return "it has the fake transport"
    if not worker.info.can_switch:
        return "it is of an older release"
    peers = [
        other
        for other in ready
        if other is not worker and other.role == worker.role and are_peers(worker.info, other.info)
    ]
    reason = None
    for peer in peers:
        prefill, decode = (worker, peer) if worker.is_decode else (peer, worker)
        if not (mismatches := _mismatches(prefill.info, decode.info)):
            return None
        reason = f"it would not pair with {peer.id}: {mismatches}"
    return reason


def _mismatches(prefill: WorkerInfo, decode: WorkerInfo) -> str:
    try:
        negotiation.agree(prefill, negotiation.handshake_request(decode, "", decode.transports))
    except MismatchError as error:
        return "; ".join(
            f"{each.field} is {each.prefill_value} on prefill and {each.decode_value} on decode"
            for each in error.mismatches
        )
    return ""
