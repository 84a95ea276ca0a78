"""What a worker does when it can pair with none of its peers."""

from collections.abc import Iterable, Sequence

from pdmesh.v1.worker_pb2 import Mismatch, WorkerRecord


def explain(prefill_id: str, decode_id: str, mismatches: Iterable[Mismatch]) -> str:
    return f"{decode_id} can't pair with {prefill_id}:" + "".join(
        f"\n  {m.field}: {m.prefill_value} on {prefill_id}, {m.decode_value} on {decode_id}; "
        f"{m.remedy}"
        for m in mismatches
    )


def refusal_of_decode(decode: WorkerRecord, prefills: Sequence[WorkerRecord]) -> str | None:
    """Why a decode worker must exit: it has never been of use, and all its peers refuse it."""
    if decode.status.established:
        return None
    return _unanimous([(prefill, decode) for prefill in prefills])


def refusal_of_prefill(prefill: WorkerRecord, decodes: Sequence[WorkerRecord]) -> str | None:
    """The same for a prefill worker, which outlasts a decode worker that is as new as itself."""
    if prefill.status.established or not all(decode.status.established for decode in decodes):
        return None
    return _unanimous([(prefill, decode) for decode in decodes])


def _unanimous(pairs: Iterable[tuple[WorkerRecord, WorkerRecord]]) -> str | None:
    reasons = []
    for prefill, decode in pairs:
        outcomes = {pairing.prefill_incarnation: pairing for pairing in decode.status.pairings}
        pairing = outcomes.get(prefill.info.incarnation)
        if pairing is None or not pairing.mismatches:
            return None
        reasons.append(explain(prefill.info.id, decode.info.id, pairing.mismatches))
    return "\n".join(reasons) or None
