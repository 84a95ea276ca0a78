"""Decides whether two workers can pair, and on what plan. Both derive it from the same facts."""

import dataclasses
from collections.abc import Iterable, Sequence

from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind
from pdmesh.kv_transfer.plan.pool_plan import PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan
from pdmesh.kv_transfer.protocol.mismatch import Comparison, MismatchError, find_mismatches
from pdmesh.kv_transfer.protocol.terms import choose_terms, describe_state_dtypes
from pdmesh.v1.kv_pb2 import KvGeometry
from pdmesh.v1.prefill_pb2 import HandshakeRequest
from pdmesh.v1.worker_pb2 import WorkerInfo

PROTOCOL_VERSION = 1
MAX_RANKS = 1024
SAME_MODEL = "give both the same --model, or different --revision labels"
UPGRADE = "upgrade pdmesh"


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


def agree(prefill: WorkerInfo, request: HandshakeRequest) -> TransferPlan:
    """Raises MismatchError with every reason that the two workers can't pair."""
    comparisons = _compare_workers(prefill, request)
    try:
        sources = _parse_ranks(prefill.geometries)
        destinations = _parse_destinations(request)
    except ValueError as error:
        comparisons.append(Comparison("dst_ranks", "valid", error, UPGRADE))
        raise MismatchError(find_mismatches(comparisons)) from None
    comparisons.append(_compare_caches(sources, destinations))
    if prefill.policy.refuse_conversion or request.policy.refuse_conversion:
        comparisons += _compare_geometries(sources, destinations)
    if mismatches := find_mismatches(comparisons):
        raise MismatchError(mismatches)
    try:
        pool_plans = [
            choose_terms(PoolPlan(sources, destinations, pool), prefill.policy, request.policy)
            for pool in range(len(destinations[0].pools))
        ]
    except ValueError as error:
        mismatch = Comparison("dst_ranks", "valid", error, SAME_MODEL).to_mismatch()
        raise MismatchError([mismatch]) from None
    return TransferPlan(tuple(pool_plans))


def _compare_workers(prefill: WorkerInfo, request: HandshakeRequest) -> list[Comparison]:
    ours, theirs = prefill.fingerprint, request.fingerprint
    comparisons = [
        Comparison("protocol_version", prefill.protocol_version, request.protocol_version, UPGRADE),
        Comparison("fingerprint.config", ours.config, theirs.config, SAME_MODEL),
        Comparison("fingerprint.tokenizer", ours.tokenizer, theirs.tokenizer, SAME_MODEL),
        Comparison("fingerprint.weights", ours.weights, theirs.weights, SAME_MODEL),
        Comparison(
            "fingerprint.weight_dtype",
            ours.weight_dtype or "auto",
            theirs.weight_dtype or "auto",
            "set --weight-dtype alike",
        ),
        Comparison(
            "fingerprint.activation_dtype",
            ours.activation_dtype or "auto",
            theirs.activation_dtype or "auto",
            "set --activation-dtype alike",
        ),
        Comparison(
            "fingerprint.kv_form",
            ours.kv_form or "pdmesh",
            theirs.kv_form or "pdmesh",
            "this model's KV passes only between workers with the same --engine and kind of "
            "device, and the same --model-impl and release of transformers",
        ),
    ]
    if not common_transports(prefill, request):
        on_prefill = " or ".join(prefill.transports)
        on_decode = " or ".join(request.transports) or "none"
        comparisons.append(Comparison("transports", on_prefill, on_decode, "set --transport alike"))
    return comparisons


def _parse_ranks(messages: Iterable[KvGeometry]) -> tuple[Geometry, ...]:
    """Raises ValueError unless the ranks differ only in which heads they hold."""

    def without_heads(rank: Geometry) -> Geometry:
        groups = tuple(dataclasses.replace(group, first_head=0) for group in rank.groups)
        return dataclasses.replace(rank, groups=groups)

    ranks = tuple(map(Geometry.from_proto, messages))
    if len(ranks) > MAX_RANKS or len(set(map(without_heads, ranks))) != 1:
        raise ValueError("not a list of ranks that differ only in their heads")
    return ranks


def _parse_destinations(request: HandshakeRequest) -> tuple[Geometry, ...]:
    ranks = _parse_ranks(request.dst_ranks)
    first = request.dst_ranks[0]
    stated = request.dst_page_size, request.dst_kv_item_len, request.dst_layout, request.dst_dtype
    if stated != (first.page_size, first.kv_item_len, first.layout, first.dtype):
        raise ValueError("at odds with dst_page_size, dst_kv_item_len, dst_layout or dst_dtype")
    return ranks


def _compare_caches(sources: Sequence[Geometry], destinations: Sequence[Geometry]) -> Comparison:
    """Compares what the model caches, however each side splits it among ranks.

    A side's last rank holds the highest heads, and so gives their total.
    """
    on_prefill, on_decode = sources[-1].groups, destinations[-1].groups
    if on_prefill[-1].is_draft and not on_decode[-1].is_draft:
        on_prefill = on_prefill[:-1]  # A decode worker without an MTP head ignores that cache.
    return Comparison(
        "dst_ranks.groups",
        " + ".join(map(_describe_group, on_prefill)),
        " + ".join(map(_describe_group, on_decode)),
        SAME_MODEL,
    )


def _describe_group(group: CacheGroup) -> str:
    dims = f"({group.key_dim}, {group.value_dim})"
    text = f"{group.num_layers} layers x {group.heads.stop} heads x {dims}"
    if group.window:
        text += f" in a window of {group.window}"
    if group.kind is not GroupKind.KV:
        text += f" of {group.kind.name.lower()}"
    if group.is_draft:
        text += " to draft"
    return text


def _compare_geometries(
    sources: Sequence[Geometry], destinations: Sequence[Geometry]
) -> list[Comparison]:
    """These must be equal only when a side refuses conversion."""

    def alike(flag: str) -> str:
        return f"set {flag} alike, or --kv-conversion auto on both"

    ours, theirs = sources[0], destinations[0]
    derived = "it follows from --page-size, --kv-cache-dtype and --tensor-parallel-size"
    return [
        Comparison("dst_page_size", ours.page_size, theirs.page_size, alike("--page-size")),
        Comparison("dst_kv_item_len", ours.kv_item_len, theirs.kv_item_len, derived),
        Comparison("dst_layout", ours.layout, theirs.layout, alike("--kv-layout")),
        Comparison("dst_dtype", ours.dtype, theirs.dtype, alike("--kv-cache-dtype")),
        Comparison("dst_ranks", len(sources), len(destinations), alike("--tensor-parallel-size")),
        Comparison(
            "dst_ranks.groups.dtype",
            describe_state_dtypes(ours),
            describe_state_dtypes(theirs),
            alike("--dtype and --mamba-ssm-dtype"),
        ),
    ]
