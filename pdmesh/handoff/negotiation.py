"""Whether two workers can pair, and what a worker does when it can pair with none."""

from collections.abc import Iterable, Sequence

from pdmesh.kv.geometry import dtype_name, layout_name
from pdmesh.v1.kv_pb2 import CacheGroup
from pdmesh.v1.prefill_pb2 import HandshakeRequest
from pdmesh.v1.worker_pb2 import Mismatch, WorkerInfo, WorkerRecord

PROTOCOL_VERSION = 1


def are_peers(a: WorkerInfo, b: WorkerInfo) -> bool:
    return (a.served_model_name, a.revision) == (b.served_model_name, b.revision)


def handshake_request(
    decode: WorkerInfo, prefill_incarnation: str, transports: Iterable[str]
) -> HandshakeRequest:
    geometry = decode.geometries[0]
    return HandshakeRequest(
        protocol_version=decode.protocol_version,
        decode_id=decode.id,
        prefill_incarnation=prefill_incarnation,
        fingerprint=decode.fingerprint,
        dst_page_size=geometry.page_size,
        dst_kv_item_len=geometry.kv_item_len,
        dst_layout=geometry.layout,
        dst_dtype=geometry.dtype,
        dst_groups=geometry.groups,
        transports=transports,
    )


def common_transports(prefill: WorkerInfo, request: HandshakeRequest) -> list[str]:
    return [name for name in request.transports if name in prefill.transports]


def find_mismatches(prefill: WorkerInfo, request: HandshakeRequest) -> list[Mismatch]:
    """Every reason that the prefill worker can't serve the request's sender."""
    ours, model, theirs = prefill.geometries[0], prefill.fingerprint, request.fingerprint
    same_model = "give both the same --model, or different --revision labels"
    fields: list[tuple[str, object, object, str]] = [
        ("protocol_version", prefill.protocol_version, request.protocol_version, "upgrade pdmesh"),
        ("fingerprint.config", model.config, theirs.config, same_model),
        ("fingerprint.tokenizer", model.tokenizer, theirs.tokenizer, same_model),
        ("fingerprint.weights", model.weights, theirs.weights, same_model),
        ("dst_page_size", ours.page_size, request.dst_page_size, "set --page-size alike"),
        (
            "dst_kv_item_len",
            ours.kv_item_len,
            request.dst_kv_item_len,
            "it follows from --page-size, --kv-cache-dtype and --model",
        ),
        (
            "dst_layout",
            layout_name(ours.layout),
            layout_name(request.dst_layout),
            "set --kv-layout alike",
        ),
        (
            "dst_dtype",
            dtype_name(ours.dtype),
            dtype_name(request.dst_dtype),
            "set --kv-cache-dtype alike",
        ),
        ("dst_groups", _groups(ours.groups), _groups(request.dst_groups), same_model),
    ]
    if not common_transports(prefill, request):
        offers = (
            " or ".join(names) or "none" for names in (prefill.transports, request.transports)
        )
        fields.append(("transports", next(offers), next(offers), "set --transport alike"))
    return [
        Mismatch(field=field, prefill_value=str(a), decode_value=str(b), remedy=remedy)
        for field, a, b, remedy in fields
        if a != b
    ]


def _groups(groups: Iterable[CacheGroup]) -> str:
    return " + ".join(
        f"{g.num_layers} layers x {g.num_heads} heads x ({g.key_dim}, {g.value_dim})"
        + (f" in a window of {g.window}" if g.window else "")
        for g in groups
    )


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
