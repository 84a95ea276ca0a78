"""Describes the workers, as `/mesh` shows them and `/metrics` counts them."""

import asyncio
from collections.abc import Collection, Mapping

import grpc

from pdmesh.config.values import parse_object
from pdmesh.kv.geometry import dtype_name, layout_name
from pdmesh.kv_transfer.protocol.pairings import describe_terms, find_differences
from pdmesh.sampling.features import feature_names, missing_features
from pdmesh.v1.worker_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    Pairing,
    WorkerInfo,
    WorkerStatus,
)

from ..request import Json
from ..routing.workers import WorkerState

DESCRIBE_TIMEOUT_S = 1.0
SERVING_STATES = {WORKER_STATE_READY: "ready", WORKER_STATE_DRAINING: "draining"}


async def describe_workers(workers: Collection[WorkerState]) -> list[Json]:
    """Lists prefill workers first, and each role by id."""
    infos = {worker.incarnation: worker.info for worker in workers}
    reports = await asyncio.gather(*(_describe(worker, infos) for worker in workers))
    return sorted(reports, key=lambda report: (report["role"] == "decode", report["id"]))


async def _describe(worker: WorkerState, infos: Mapping[str, WorkerInfo]) -> Json:
    """Asks the worker itself, since what it last told the bootstrap is a moment old."""
    record = worker.remote.record
    is_reachable = True
    if record.status.state in SERVING_STATES:
        try:
            record = await worker.remote.describe(DESCRIBE_TIMEOUT_S)
        except grpc.RpcError:
            is_reachable = False
    info = record.info
    status = record.status
    return {
        "id": info.id,
        "role": worker.role,
        "state": SERVING_STATES.get(status.state, "starting") if is_reachable else "unreachable",
        "model": info.served_model_name,
        "pid": info.pid,
        "address": info.address,
        "incarnation": info.incarnation,
        "revision": info.revision,
        "switch_reason": info.switch_reason,
        "context_length": info.context_length,
        "engine": worker.engine,
        "engine_version": info.engine_version,
        "missing_features": feature_names(missing_features(info)),
        "kernels": info.kernels,
        "num_threads": info.num_threads,
        "num_replicas": info.num_replicas,
        "max_running_requests": info.max_running_requests,
        "resolved_settings": _resolved_settings(info),
        **_geometry(info),
        "transports": list(info.transports),
        **_counters(status),
        "pools": _pools(status),
        "fallbacks": dict(status.fallbacks),
        "pairings": [
            _pairing(pairing, infos.get(pairing.prefill_incarnation), info, is_reachable)
            for pairing in status.pairings
        ],
    }


def _resolved_settings(info: WorkerInfo) -> Json:
    try:
        return parse_object(info.resolved_settings)
    except ValueError:  # It is empty until the model has loaded, and on an earlier release.
        return {}


def _geometry(info: WorkerInfo) -> Json:
    if not info.geometries:
        return {}
    geometry = info.geometries[0]
    return {
        "ranks_per_replica": len(info.geometries),
        "page_size": geometry.page_size,
        "kv_item_len": geometry.kv_item_len,
        "kv_layout": layout_name(geometry.layout),
        "kv_cache_dtype": dtype_name(geometry.dtype),
    }


def _counters(status: WorkerStatus) -> Json:
    return {
        "requests_active": status.requests_active,
        "requests_waiting": status.requests_waiting,
        "prompt_tokens_pending": status.prompt_tokens_pending,
        "pages_total": status.pages_total,
        "pages_in_use": status.pages_in_use,
        "pages_cached": status.pages_cached,
        "pages_quarantined": status.pages_quarantined,
        "prompt_tokens_computed": status.prompt_tokens_computed,
        "kv_bytes_received": status.kv_bytes_received,
        "handoffs_failed": status.handoffs_failed,
        "staging_bytes_in_use": status.staging_bytes_in_use,
        "requests_running_peak": status.requests_running_peak,
        "requests_retracted": status.requests_retracted,
        "prompt_tokens_cached": status.prompt_tokens_cached,
        "guesses_checked": status.guesses_checked,
        "guesses_accepted": status.guesses_accepted,
        "busy_s": status.busy_s,
    }


def _pools(status: WorkerStatus) -> list[Json]:
    return [
        {
            "name": pool.name,
            "total": pool.total,
            "in_use": pool.in_use,
            "cached": pool.cached,
            "quarantined": pool.quarantined,
        }
        for pool in status.pools
    ]


def _pairing(
    pairing: Pairing, prefill: WorkerInfo | None, decode: WorkerInfo, is_reachable: bool
) -> Json:
    """A decode worker reports a silent prefill worker, but can't report its own silence."""
    error = pairing.error if is_reachable else f"{decode.id} can't be reached"
    is_converted = pairing.terms.converted
    if pairing.transport:
        state = "suspended" if error else "agreed"
    else:
        state = "refused" if pairing.mismatches else "pending"
    reasons = [
        f"{mismatch.field}: {mismatch.prefill_value} on prefill, {mismatch.decode_value} on decode"
        for mismatch in pairing.mismatches
    ]
    return {
        "prefill": pairing.prefill_id,
        "state": state,
        "transport": pairing.transport or None,
        "terms": describe_terms(pairing.terms) if pairing.transport else None,
        "differences": find_differences(prefill, decode) if prefill and is_converted else [],
        "reason": "; ".join(reasons) or error or None,
    }
