"""Decides when a new worker that can pair with none of its peers must exit, and explains why.

A worker is new until it is `established`, by pairing with a peer or by serving a request.
"""

from collections.abc import Iterable, Sequence

from pdmesh.v1.worker_pb2 import Mismatch, WorkerRecord


def explain(prefill_id: str, decode_id: str, mismatches: Iterable[Mismatch]) -> str:
    lines = [
        f"  {mismatch.field}: {mismatch.prefill_value} on {prefill_id}, "
        f"{mismatch.decode_value} on {decode_id}; {mismatch.remedy}"
        for mismatch in mismatches
    ]
    return "\n".join([f"{decode_id} can't pair with {prefill_id}:", *lines])


def refusal_of_decode(decode: WorkerRecord, prefills: Sequence[WorkerRecord]) -> str | None:
    """Returns why a decode worker must exit, if it is new and all its peers refuse it."""
    if decode.status.established:
        return None
    return _explain_if_all_refused([(prefill, decode) for prefill in prefills])


def refusal_of_prefill(prefill: WorkerRecord, decodes: Sequence[WorkerRecord]) -> str | None:
    """Returns why a prefill worker must exit, if it is new and all its peers refuse it.

    When a decode worker is new as well, that one exits and the prefill worker stays.
    """
    if prefill.status.established or not all(decode.status.established for decode in decodes):
        return None
    return _explain_if_all_refused([(prefill, decode) for decode in decodes])


def _explain_if_all_refused(pairs: Iterable[tuple[WorkerRecord, WorkerRecord]]) -> str | None:
    reasons = []
    for prefill, decode in pairs:
        outcomes = {pairing.prefill_incarnation: pairing for pairing in decode.status.pairings}
        pairing = outcomes.get(prefill.info.incarnation)
        if pairing is None or not pairing.mismatches:
            return None
        reasons.append(explain(prefill.info.id, decode.info.id, pairing.mismatches))
    return "\n".join(reasons) or None
