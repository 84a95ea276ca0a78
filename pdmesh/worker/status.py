"""Builds the record that a worker shows to the bootstrap, its peers and the gateway."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence

from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.interface import LoadedModel, Replica, ReplicaStats
from pdmesh.kv_transfer.interface import TransferStats
from pdmesh.kv_transfer.protocol.negotiation import PROTOCOL_VERSION
from pdmesh.sampling.features import LAST_KNOWN_FEATURE
from pdmesh.v1 import worker_pb2
from pdmesh.v1.worker_pb2 import (
    Pairing,
    PoolUse,
    TransferPolicy,
    Work,
    WorkerInfo,
    WorkerRecord,
    WorkerStatus,
)
from pdmesh.worker.lifecycle import Lifecycle

STAGING_POLICIES = {
    "auto": worker_pb2.STAGING_UNSPECIFIED,
    "always": worker_pb2.STAGING_ALWAYS,
    "never": worker_pb2.STAGING_NEVER,
}


def describe_worker(settings: WorkerSettings, kernels: str, staging_bytes: int) -> WorkerInfo:
    """Returns what all of a worker's incarnations share, as far as it is known before loading."""
    return WorkerInfo(
        id=settings.worker_id or "",
        protocol_version=PROTOCOL_VERSION,
        served_model_name=settings.model_name,
        revision=settings.revision,
        pid=os.getpid(),
        engine=settings.engine,
        last_known_feature=LAST_KNOWN_FEATURE,
        kernels=kernels,
        num_threads=settings.num_threads or 0,
        num_replicas=settings.data_parallel_size,
        has_no_prefix_cache=not settings.prefix_cache or settings.transport == "fake",
        policy=TransferPolicy(
            refuse_conversion=settings.kv_conversion == "refuse",
            staging=STAGING_POLICIES[settings.kv_staging],
            staging_bytes=staging_bytes,
            checksums=settings.kv_checksum,
        ),
    )


def describe_model(settings: WorkerSettings, model: LoadedModel) -> WorkerInfo:
    """Returns the rest of the worker's info."""
    resolved = {"dtype": model.fingerprint.dtype or settings.dtype, **model.resolved_settings}
    info = WorkerInfo(
        resolved_settings=json.dumps(resolved),
        engine_version=model.engine_version,
        can_switch=settings.transport != "fake",
        missing_features=sorted(model.missing_features),
        fingerprint=model.fingerprint,
        context_length=model.context_length,
        max_running_requests=model.max_running_requests,
        transports=["fake"] if settings.transport == "fake" else model.transports,
        geometries=[geometry.to_proto() for geometry in model.geometries],
    )
    if model.has_foreign_layout:
        info.policy.staging = worker_pb2.STAGING_ALWAYS
        info.policy.always_scatters = True
    return info


class StatusReporter:
    def __init__(
        self,
        info: WorkerInfo,
        lifecycle: Lifecycle,
        transfer_stats: TransferStats,
        fallbacks: Counter[str],
    ) -> None:
        self._info = info
        self._lifecycle = lifecycle
        self._transfer_stats = transfer_stats
        self._fallbacks = fallbacks
        self._replicas: Sequence[Replica] = ()
        self._pairings: Callable[[], list[Pairing]] = list

    def include(self, replicas: Sequence[Replica], pairings: Callable[[], list[Pairing]]) -> None:
        """Adds what exists only once the model is loaded."""
        self._replicas = replicas
        self._pairings = pairings

    def record(self) -> WorkerRecord:
        record = WorkerRecord(info=self._info, status=self.load())
        record.status.pairings.extend(self._pairings())
        return record

    def load(self) -> WorkerStatus:
        """Returns the status without its pairings, which seldom change."""
        switch = self._lifecycle.switch
        status = WorkerStatus(
            state=self._lifecycle.state,
            epoch=self._lifecycle.epoch,
            established=self._lifecycle.established,
            next_role=switch.role if switch else worker_pb2.ROLE_UNSPECIFIED,
            kv_bytes_received=self._transfer_stats.bytes_received,
            handoffs_failed=self._transfer_stats.handoffs_failed,
            fallbacks=self._fallbacks,
        )
        for replica in self._replicas:
            _add_replica(status, replica, len(self._replicas))
        return status


def _add_replica(status: WorkerStatus, replica: Replica, num_replicas: int) -> None:
    load = status.replicas.add(
        requests_active=replica.num_requests, prompt_tokens_pending=replica.prompt_tokens_pending
    )
    status.requests_active += load.requests_active
    status.prompt_tokens_pending += load.prompt_tokens_pending
    status.staging_bytes_in_use += replica.transfer.staging.bytes_in_use

    stats = replica.stats()
    status.requests_waiting += stats.num_waiting
    status.requests_running_peak += stats.peak_running
    status.prompt_tokens_computed += stats.counters.prompt_tokens_computed
    status.prompt_tokens_cached += stats.counters.prompt_tokens_cached
    status.requests_retracted += stats.counters.requests_retracted
    status.guesses_checked += stats.counters.draft_tokens_verified
    status.guesses_accepted += stats.counters.draft_tokens_accepted
    for index, pool in enumerate(stats.pools):
        _add_pool(status, index, pool)
    _add_work(status.work, stats, num_replicas)
    status.busy_s = (status.work.prompt_s + status.work.decode_s) / num_replicas


def _add_work(work: Work, stats: ReplicaStats, num_replicas: int) -> None:
    meter = stats.counters.work
    work.prompt_s += meter.prompt_s
    work.prompt_tokens += stats.counters.prompt_tokens_computed
    work.prompts += meter.prompts
    work.decode_s += meter.decode_s
    work.decode_steps += meter.decode_steps
    work.shortest_step_s = min(
        filter(None, [work.shortest_step_s, meter.shortest_step_s]), default=0.0
    )
    work.decode_occupancy += stats.decode_occupancy / num_replicas


def _add_pool(status: WorkerStatus, index: int, pool: PoolUse) -> None:
    """Every replica has the same pools, so they are summed by their index."""
    if index == len(status.pools):
        status.pools.add(name=pool.name)
    summed = status.pools[index]
    summed.total += pool.total
    summed.in_use += pool.in_use
    summed.cached += pool.cached
    summed.quarantined += pool.quarantined
    status.pages_total += pool.total
    status.pages_in_use += pool.in_use
    status.pages_cached += pool.cached
    status.pages_quarantined += pool.quarantined
