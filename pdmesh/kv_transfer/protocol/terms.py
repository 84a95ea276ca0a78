"""Chooses how each pool moves between two workers that fit: staging, checksums and chunk size."""

import dataclasses
import math

from pdmesh.kv.geometry import Geometry
from pdmesh.kv_transfer.plan.pool_plan import PoolPlan
from pdmesh.kv_transfer.plan.transfer_plan import converts
from pdmesh.kv_transfer.protocol.mismatch import Comparison, MismatchError
from pdmesh.v1.worker_pb2 import STAGING_ALWAYS, STAGING_NEVER, TransferPolicy

MIB = 1 << 20
DIRECT_CHUNK_BYTES = 256 * MIB
SLICED_CHUNK_BYTES = 32 * MIB
"""Converting without staging can take a range for each token, and must still beat the timeout."""
CHUNKS_IN_STAGING = 4
"""With several chunks in a buffer, packing overlaps reading, and no peer needs all of it."""


def choose_terms(pool_plan: PoolPlan, prefill: TransferPolicy, decode: TransferPolicy) -> PoolPlan:
    """Raises MismatchError if the two policies allow no way to move the pool."""
    staged = _is_staged(pool_plan, prefill, decode)
    checksums = prefill.checksums or decode.checksums
    pool_plan = dataclasses.replace(
        pool_plan, staged=staged, checksums=checksums, always_scatters=decode.always_scatters
    )
    return dataclasses.replace(pool_plan, chunk_pages=_chunk_pages(pool_plan, prefill, decode))


def describe_state_dtypes(geometry: Geometry) -> str:
    return ", ".join(dict.fromkeys(group.dtype for group in geometry.groups if group.dtype))


def _is_staged(pool_plan: PoolPlan, prefill: TransferPolicy, decode: TransferPolicy) -> bool:
    settings = {prefill.staging, decode.staging}
    if {STAGING_ALWAYS, STAGING_NEVER} <= settings:
        names = {STAGING_ALWAYS: "always", STAGING_NEVER: "never"}
        remedy = "set --kv-staging alike; a vLLM worker always stages"
        raise _refusal("policy.staging", names[prefill.staging], names[decode.staging], remedy)
    if STAGING_ALWAYS in settings:
        return True
    if STAGING_NEVER in settings:
        if not pool_plan.can_be_direct:
            on_prefill = _describe_storage(pool_plan, pool_plan.sources[0])
            on_decode = _describe_storage(pool_plan, pool_plan.destinations[0])
            remedy = "converting these needs staging, so set --kv-staging auto"
            raise _refusal("dst_layout, dst_dtype", on_prefill, on_decode, remedy)
        return False
    staging_bytes = min(prefill.staging_bytes, decode.staging_bytes)
    if (
        pool_plan.is_state
        and pool_plan.total_page_bytes > staging_bytes
        and pool_plan.can_be_direct
    ):
        return False
    return not pool_plan.direct_is_cheaper


def _chunk_pages(pool_plan: PoolPlan, prefill: TransferPolicy, decode: TransferPolicy) -> int:
    """Returns the most destination pages that one chunk may have."""
    limits = []
    if not pool_plan.staged:
        is_converted = converts(pool_plan.sources, pool_plan.destinations)
        chunk_bytes = SLICED_CHUNK_BYTES if is_converted else DIRECT_CHUNK_BYTES
        limits.append(chunk_bytes // pool_plan.total_page_bytes)
    for role, buffer_bytes, page_bytes in [
        ("prefill", prefill.staging_bytes, pool_plan.source_staging_layout.page_bytes),
        ("decode", decode.staging_bytes, pool_plan.destination_staging_layout.page_bytes),
    ]:
        if page_bytes > buffer_bytes:
            unit = "a request's state" if pool_plan.is_state else "one page"
            needed_mb = math.ceil(page_bytes / MIB)
            remedy = f"to stage {unit}, set --staging-buffer-mb to {needed_mb} or more on {role}"
            field = "policy.staging_bytes"
            raise _refusal(field, prefill.staging_bytes, decode.staging_bytes, remedy)
        if page_bytes:
            limits.append(buffer_bytes // CHUNKS_IN_STAGING // page_bytes)
    return max(1, min(limits))


def _describe_storage(pool_plan: PoolPlan, geometry: Geometry) -> str:
    if pool_plan.is_state:
        return describe_state_dtypes(geometry)
    return f"{geometry.layout} {geometry.dtype}"


def _refusal(field: str, on_prefill: object, on_decode: object, remedy: str) -> MismatchError:
    return MismatchError([Comparison(field, on_prefill, on_decode, remedy).to_mismatch()])
