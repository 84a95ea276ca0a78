"""The decode worker's call of `Handshake`, which yields a tested connection to a prefill worker."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from pdmesh.kv_transfer.connection import PeerConnection
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol import negotiation
from pdmesh.kv_transfer.protocol.mismatch import MismatchError
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.transport.base import TransportError
from pdmesh.v1.prefill_pb2 import Agreement, HandshakeRequest
from pdmesh.v1.prefill_pb2_grpc import PrefillStub
from pdmesh.v1.worker_pb2 import WorkerInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairedPrefill:
    """A prefill worker that agreed to a handshake, and whose memory passed the test reads."""

    info: WorkerInfo
    channel: grpc.aio.Channel
    handshake: HandshakeRequest
    connection: PeerConnection


async def shake_hands(
    channel: grpc.aio.Channel,
    prefill: WorkerInfo,
    decode: WorkerInfo,
    replicas: Sequence[TransferReplica],
    timeout_s: float,
    fallbacks: Counter[str],
) -> PairedPrefill:
    """Offers the decode worker's transports, until one passes its test reads.

    MismatchError is final. After TransportError or gRPC's own error, another try may succeed.
    """
    offered = list(decode.transports)
    while True:
        request = negotiation.handshake_request(decode, prefill.incarnation, offered)
        reply = await PrefillStub(channel).Handshake(request, timeout=timeout_s)
        if reply.refusal.mismatches:
            raise MismatchError(reply.refusal.mismatches)
        plan = negotiation.agree(prefill, request)
        transport = _agreed_transport(reply.agreement, plan, prefill.num_replicas, offered)
        connection = PeerConnection(replicas, plan, transport)
        try:
            await connection.open(reply.agreement.endpoints, timeout_s)
        except TransportError as error:
            offered.remove(transport)
            if not set(offered) & set(prefill.transports):
                raise
            log.warning("not using %s with %s: %s", transport, prefill.id, error)
            fallbacks["transport"] += 1
        else:
            _warn_of_other_dtype(prefill, decode)
            return PairedPrefill(prefill, channel, request, connection)


def _warn_of_other_dtype(prefill: WorkerInfo, decode: WorkerInfo) -> None:
    theirs, ours = prefill.fingerprint.dtype, decode.fingerprint.dtype
    if theirs and ours and theirs != ours:
        log.warning(
            "%s computes in %s and this worker in %s, so an answer can depend on which of them "
            "computes its prompt; set --dtype alike to avoid that",
            prefill.id,
            theirs,
            ours,
        )


def _agreed_transport(
    agreement: Agreement, plan: TransferPlan, num_replicas: int, offered: list[str]
) -> str:
    """Checks the prefill worker's agreement against the plan that this side derived."""
    transports = {endpoint.transport for endpoint in agreement.endpoints}
    has_every_rank = len(agreement.endpoints) == num_replicas * len(plan.sources)
    has_one_offered_transport = len(transports) == 1 and transports <= set(offered)
    if not (has_every_rank and has_one_offered_transport and agreement.terms == plan.terms):
        raise TransportError("it agreed to something that wasn't offered")
    return transports.pop()
