"""Whether two workers can pair, and on what plan. Both sides derive it from the same facts."""

import dataclasses
from collections.abc import Iterable, Sequence

from pdmesh.kv.geometry import Geometry, GroupKind
from pdmesh.kv.leg import Leg
from pdmesh.kv.plan import Plan, converts
from pdmesh.v1.prefill_pb2 import HandshakeRequest
from pdmesh.v1.worker_pb2 import Mismatch, Staging, WorkerInfo

PROTOCOL_VERSION = 1
MAX_RANKS = 1024
DIRECT_PIECE_BYTES = 256 << 20
SLICED_PIECE_BYTES = 32 << 20
"""Converting without staging can take a range for each token, and must still beat the timeout."""
PIECES_IN_STAGING = 4
"""So that packing overlaps reading, and no one peer needs the whole buffer."""
SAME_MODEL = "give both the same --model, or different --revision labels"

Comparison = tuple[str, object, object, str]
"""A field, its value on prefill and on decode, and what to do if they differ."""


class MismatchError(Exception):
    def __init__(self, mismatches: Sequence[Mismatch]) -> None:
        super().__init__(", ".join(mismatch.field for mismatch in mismatches))
        self.mismatches = mismatches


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
        dst_ranks=decode.geometries,
        transports=transports,
        policy=decode.policy,
    )


def common_transports(prefill: WorkerInfo, request: HandshakeRequest) -> list[str]:
    return [name for name in request.transports if name in prefill.transports]


def agree(prefill: WorkerInfo, request: HandshakeRequest) -> Plan:
    """Raises MismatchError with every reason that the two can't pair."""
    model, theirs = prefill.fingerprint, request.fingerprint
    weight_types = model.weight_dtype or "auto", theirs.weight_dtype or "auto"
    comparisons: list[Comparison] = [
        ("protocol_version", prefill.protocol_version, request.protocol_version, "upgrade pdmesh"),
        ("fingerprint.config", model.config, theirs.config, SAME_MODEL),
        ("fingerprint.tokenizer", model.tokenizer, theirs.tokenizer, SAME_MODEL),
        ("fingerprint.weights", model.weights, theirs.weights, SAME_MODEL),
        ("fingerprint.weight_dtype", *weight_types, "set --weight-dtype alike"),
    ]
    if not common_transports(prefill, request):
        ours, offered = (" or ".join(side.transports) for side in (prefill, request))
        comparisons.append(("transports", ours, offered or "none", "set --transport alike"))
    try:
        sources, destinations = _ranks(prefill), _destinations(request)
    except ValueError as error:
        raise _refusal([*comparisons, ("dst_ranks", "valid", error, "upgrade pdmesh")]) from None
    drafts = destinations[0].groups[-1].is_draft
    comparisons.append(
        ("dst_ranks.groups", _cache(sources, drafts), _cache(destinations, drafts), SAME_MODEL)
    )
    if prefill.policy.refuse_conversion or request.policy.refuse_conversion:
        comparisons += _geometries(sources, destinations)
    if (refusal := _refusal(comparisons)).mismatches:
        raise refusal
    legs = [Leg(sources, destinations, pool) for pool in range(len(destinations[0].pools))]
    try:
        legs = [_choose_staging(leg, prefill, request) for leg in legs]
        return Plan(tuple(_size_pieces(leg, prefill, request) for leg in legs))
    except ValueError as error:
        raise _refusal([("dst_ranks", "valid", error, SAME_MODEL)]) from None


def _refusal(comparisons: Iterable[Comparison]) -> MismatchError:
    return MismatchError(
        [
            Mismatch(field=field, prefill_value=str(a), decode_value=str(b), remedy=remedy)
            for field, a, b, remedy in comparisons
            if a != b
        ]
    )


def _ranks(worker: WorkerInfo) -> tuple[Geometry, ...]:
    return _alike([Geometry.from_proto(rank) for rank in worker.geometries])


def _destinations(request: HandshakeRequest) -> tuple[Geometry, ...]:
    ranks = _alike([Geometry.from_proto(rank) for rank in request.dst_ranks])
    first = request.dst_ranks[0]
    stated = request.dst_page_size, request.dst_kv_item_len, request.dst_layout, request.dst_dtype
    if stated != (first.page_size, first.kv_item_len, first.layout, first.dtype):
        raise ValueError("at odds with dst_page_size, dst_kv_item_len, dst_layout or dst_dtype")
    return ranks


def _alike(ranks: list[Geometry]) -> tuple[Geometry, ...]:
    def without_heads(rank: Geometry) -> Geometry:
        groups = tuple(dataclasses.replace(group, first_head=0) for group in rank.groups)
        return dataclasses.replace(rank, groups=groups)

    if len(ranks) > MAX_RANKS or len(set(map(without_heads, ranks))) != 1:
        raise ValueError("not a list of ranks that differ only in their heads")
    return tuple(ranks)


def _cache(ranks: Sequence[Geometry], with_draft: bool) -> str:
    """The model's cache, however it is split among ranks."""
    return " + ".join(
        f"{g.num_layers} layers x {g.heads.stop} heads x ({g.key_dim}, {g.value_dim})"
        + (f" in a window of {g.window}" if g.window else "")
        + ("" if g.kind is GroupKind.KV else f" of {g.kind.name.lower()}")
        + (" to draft" if g.is_draft else "")
        for g in ranks[-1].groups
        if with_draft or g is not ranks[-1].groups[-1] or not g.is_draft
    )


def _state_dtypes(geometry: Geometry) -> str:
    return ", ".join(dict.fromkeys(group.dtype for group in geometry.groups if group.dtype))


def _geometries(sources: Sequence[Geometry], destinations: Sequence[Geometry]) -> list[Comparison]:
    def alike(flag: str) -> str:
        return f"set {flag} alike, or --kv-conversion auto on both"

    ours, theirs = sources[0], destinations[0]
    states = _state_dtypes(ours), _state_dtypes(theirs)
    derived = "it follows from --page-size, --kv-cache-dtype and --tensor-parallel-size"
    return [
        ("dst_page_size", ours.page_size, theirs.page_size, alike("--page-size")),
        ("dst_kv_item_len", ours.kv_item_len, theirs.kv_item_len, derived),
        ("dst_layout", ours.layout, theirs.layout, alike("--kv-layout")),
        ("dst_dtype", ours.dtype, theirs.dtype, alike("--kv-cache-dtype")),
        ("dst_ranks", len(sources), len(destinations), alike("--tensor-parallel-size")),
        ("dst_ranks.groups.dtype", *states, alike("--dtype and --mamba-ssm-dtype")),
    ]


def _choose_staging(leg: Leg, prefill: WorkerInfo, request: HandshakeRequest) -> Leg:
    wishes = [prefill.policy.staging, request.policy.staging]
    if Staging.STAGING_NEVER not in wishes:
        room = min(prefill.policy.staging_bytes, request.policy.staging_bytes)
        is_too_large = leg.is_state and sum(map(leg.page_bytes, leg.routes)) > room
        is_direct = leg.direct_is_cheaper or (is_too_large and leg.can_be_direct)
        staged = Staging.STAGING_ALWAYS in wishes or not is_direct
    elif Staging.STAGING_ALWAYS in wishes:
        ours, theirs = ("never" if wish == Staging.STAGING_NEVER else "always" for wish in wishes)
        raise _refusal([("policy.staging", ours, theirs, "set --kv-staging alike")])
    elif not leg.can_be_direct:
        ours, theirs = (
            _state_dtypes(side) if leg.is_state else f"{side.layout} {side.dtype}"
            for side in (leg.sources[0], leg.destinations[0])
        )
        remedy = "converting these needs staging, so set --kv-staging auto"
        raise _refusal([("dst_layout, dst_dtype", ours, theirs, remedy)])
    else:
        staged = False
    checksums = prefill.policy.checksums or request.policy.checksums
    return dataclasses.replace(leg, staged=staged, checksums=checksums)


def _size_pieces(leg: Leg, prefill: WorkerInfo, request: HandshakeRequest) -> Leg:
    limit = SLICED_PIECE_BYTES if converts(leg.sources, leg.destinations) else DIRECT_PIECE_BYTES
    most = [limit // sum(map(leg.page_bytes, leg.routes))] if not leg.staged else []
    sizes = prefill.policy.staging_bytes, request.policy.staging_bytes
    for role, size, packing in zip(
        ("prefill", "decode"), sizes, (leg.packing, leg.landing), strict=True
    ):
        if packing.page_bytes > size:
            needed = -(-packing.page_bytes >> 20)
            unit = "a request's state" if leg.is_state else "one page"
            remedy = f"to stage {unit}, set --staging-buffer-mb to {needed} or more on {role}"
            values = {"prefill_value": str(sizes[0]), "decode_value": str(sizes[1])}
            raise MismatchError([Mismatch(field="policy.staging_bytes", remedy=remedy, **values)])
        if packing.page_bytes:
            most.append(size // PIECES_IN_STAGING // packing.page_bytes)
    return dataclasses.replace(leg, piece_pages=max(1, min(most)))
