"""Says, from the workers' records alone, why a worker has no partner of the other role."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from pdmesh.config.roles import other_role
from pdmesh.kv_transfer.protocol.pairings import is_fake
from pdmesh.membership.records import ROLE_NAMES
from pdmesh.v1.worker_pb2 import (
    WORKER_STATE_READY,
    WORKER_STATE_STARTING,
    Pairing,
    WorkerRecord,
)


def explain_unpaired(records: Collection[WorkerRecord]) -> dict[str, str]:
    """Returns a reason, by incarnation, for each ready worker that has no agreement.

    A worker that may be about to get one, since a peer is starting or shaking hands, has no reason.
    """
    peer_groups: defaultdict[tuple[str, str], list[WorkerRecord]] = defaultdict(list)
    for record in records:
        if not is_fake(record.info):
            peer_groups[record.info.served_model_name, record.info.revision].append(record)
    return {
        incarnation: reason
        for peers in peer_groups.values()
        for incarnation, reason in _explain_among(peers)
    }


def _explain_among(peers: Sequence[WorkerRecord]) -> Iterator[tuple[str, str]]:
    outcomes: defaultdict[str, list[Pairing]] = defaultdict(list)
    for record in peers:
        for pairing in record.status.pairings:
            outcomes[record.info.incarnation].append(pairing)
            outcomes[pairing.prefill_incarnation].append(pairing)
    roles = {ROLE_NAMES[record.info.role] for record in peers}
    starting = {
        ROLE_NAMES[each.info.role] for each in peers if each.status.state == WORKER_STATE_STARTING
    }
    for record in peers:
        info = record.info
        peer_role = other_role(ROLE_NAMES[info.role])
        pairings = outcomes[info.incarnation]
        if record.status.state != WORKER_STATE_READY or peer_role in starting:
            continue
        if peer_role not in roles:
            revision = f"revision {info.revision}" if info.revision else "no revision"
            reason = f"no {peer_role} worker serves {info.served_model_name} with {revision}"
            yield info.incarnation, f"{reason}; see --served-model-name and --revision"
        elif pairings and all(map(_has_failed, pairings)):
            yield info.incarnation, f"it can pair with no {peer_role} worker: {_why(pairings[0])}"


def _has_failed(pairing: Pairing) -> bool:
    return bool(pairing.mismatches or pairing.error)


def _why(pairing: Pairing) -> str:
    if not pairing.mismatches:
        return pairing.error
    fields = ", ".join(mismatch.field for mismatch in pairing.mismatches)
    return f"they differ in {fields}; {pairing.mismatches[0].remedy}"
