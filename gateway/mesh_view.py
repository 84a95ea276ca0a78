"""The workers, as `/mesh` shows them and `/flush_cache` reaches them."""

import asyncio
from collections.abc import Iterable
from typing import Any

import grpc

from pdmesh.handoff.pairings import describe_terms
from pdmesh.kv.geometry import dtype_name, layout_name
from pdmesh.v1.worker_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    DescribeRequest,
    FlushCacheRequest,
    Pairing,
    WorkerRecord,
)
from pdmesh.v1.worker_pb2_grpc import WorkerStub

from .members import Member

DESCRIBE_TIMEOUT_S = 1.0
FLUSH_TIMEOUT_S = 10.0
STATES = {WORKER_STATE_READY: "ready", WORKER_STATE_DRAINING: "draining"}
INFO_FIELDS = (
    "pid",
    "address",
    "incarnation",
    "revision",
    "context_length",
    "kernels",
    "num_threads",
    "num_replicas",
    "max_running_requests",
)
COUNTERS = (
    "requests_active",
    "requests_waiting",
    "prompt_tokens_pending",
    "pages_total",
    "pages_in_use",
    "pages_cached",
    "pages_quarantined",
    "prompt_tokens_computed",
    "kv_bytes_received",
    "handoffs_failed",
    "staging_bytes_in_use",
    "requests_running_peak",
    "requests_retracted",
    "prompt_tokens_cached",
    "guesses_checked",
    "guesses_accepted",
)
POOL_FIELDS = ("name", "total", "in_use", "cached", "quarantined")


async def describe_workers(members: Iterable[Member]) -> list[dict[str, Any]]:
    workers = await asyncio.gather(*map(_describe, members))
    return sorted(workers, key=lambda worker: (worker["role"] == "decode", worker["id"]))


async def flush_caches(members: Iterable[Member]) -> dict[str, int | None]:
    """The pages that each worker freed, or None if it didn't answer."""

    async def flush(member: Member) -> tuple[str, int | None]:
        try:
            with member.contact.in_use() as channel:
                request = FlushCacheRequest()
                reply = await WorkerStub(channel).FlushCache(request, timeout=FLUSH_TIMEOUT_S)
        except grpc.RpcError:
            return member.record.info.id, None
        return member.record.info.id, reply.pages_freed

    serving = [m for m in members if m.record.status.state in STATES and not m.obstacle]
    return dict(await asyncio.gather(*map(flush, serving)))


async def _describe(member: Member) -> dict[str, Any]:
    """Asks the worker itself, since what it last told the bootstrap is a moment old."""
    record, reached = member.record, True
    if record.status.state in STATES:
        try:
            with member.contact.in_use() as channel:
                call = WorkerStub(channel).Describe(DescribeRequest(), timeout=DESCRIBE_TIMEOUT_S)
                record = (await call).worker
        except grpc.RpcError:
            reached = False
    info, status = record.info, record.status
    return {
        "id": info.id,
        "role": "decode" if member.is_decode else "prefill",
        "state": STATES.get(status.state, "starting") if reached else "unreachable",
        "model": info.served_model_name,
        **{name: getattr(info, name) for name in INFO_FIELDS},
        **_geometry(record),
        "transports": list(info.transports),
        **{name: getattr(status, name) for name in COUNTERS},
        "pools": [{name: getattr(pool, name) for name in POOL_FIELDS} for pool in status.pools],
        "fallbacks": dict(status.fallbacks),
        "pairings": list(map(_pairing, status.pairings)),
    }


def _geometry(record: WorkerRecord) -> dict[str, Any]:
    if not record.info.geometries:
        return {}
    geometry = record.info.geometries[0]
    return {
        "ranks_per_replica": len(record.info.geometries),
        "page_size": geometry.page_size,
        "kv_item_len": geometry.kv_item_len,
        "kv_layout": layout_name(geometry.layout),
        "kv_cache_dtype": dtype_name(geometry.dtype),
    }


def _pairing(pairing: Pairing) -> dict[str, Any]:
    state = "refused" if pairing.mismatches else "pending"
    if pairing.transport:
        state = "suspended" if pairing.error else "agreed"
    reasons = [
        f"{m.field}: {m.prefill_value} on prefill, {m.decode_value} on decode"
        for m in pairing.mismatches
    ]
    return {
        "prefill": pairing.prefill_id,
        "state": state,
        "transport": pairing.transport or None,
        "terms": describe_terms(pairing.terms) if pairing.transport else None,
        "reason": "; ".join(reasons) or pairing.error or None,
    }
