"""Sizes a replica's pools from its settings and its ranks' memory, or explains why it can't."""

import bisect
import logging
from dataclasses import dataclass, replace

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.scheduler.limits import SchedulerLimits, window_pages
from pdmesh.engine.sizing.memory import DeviceMemory, format_bytes
from pdmesh.errors import StartupError
from pdmesh.kv.geometry import Geometry

log = logging.getLogger(__name__)

CPU_POOL_TOKENS = 65536
CPU_CACHE_TOKENS = 4096
"""On a CPU with no memory setting, these cap the KV pool and the prefix cache's first allowance."""
CPU_CHUNK_TOKENS = 256
GPU_CHUNK_TOKENS = 8192
MAX_POOL_TOKENS = 2**31
FREE_SHARE = 0.875
"""Where other processes have taken memory, pools still leave some of the rest for activations."""
DEFAULT_STATE_RATIO = 0.9
DEFAULT_TRACK_INTERVAL = 256
EXTRA_SLOTS_PER_REQUEST = 2
LARGEST_BATCH_WITH_EXTRA_SLOTS = 32


@dataclass(frozen=True)
class Sizes:
    limits: SchedulerLimits
    kv_tokens: int
    """The length of the longest sequence that the pools hold."""
    summary: str


def choose_sizes(
    settings: WorkerSettings,
    geometry: Geometry,
    memory: DeviceMemory,
    weight_bytes: int,
    on_cpu: bool,
) -> Sizes:
    """`geometry`, `memory` and `weight_bytes` are those of one rank."""
    budget = _pool_budget(settings, memory, weight_bytes)
    return _PoolSizer(settings, geometry, budget, on_cpu).choose()


@dataclass(frozen=True)
class _Budget:
    """The memory that a rank's pools may take."""

    num_bytes: int
    explanation: str


def _pool_budget(settings: WorkerSettings, memory: DeviceMemory, weight_bytes: int) -> _Budget:
    allowed_bytes = memory.static_bytes(settings) - weight_bytes
    free_bytes = int(FREE_SHARE * memory.free / memory.num_ranks)
    if allowed_bytes <= free_bytes:
        explanation = f"{memory.explain(settings)}, less {format_bytes(weight_bytes)} of weights"
        return _Budget(allowed_bytes, explanation)
    explanation = f"its part of {FREE_SHARE:.1%} of the {format_bytes(memory.free)} that are free"
    if settings.mem_fraction_static:
        log.warning("a rank's pools get %s, less than --mem-fraction-static allows", explanation)
    return _Budget(free_bytes, explanation)


def _limits_from_settings(
    settings: WorkerSettings, geometry: Geometry, on_cpu: bool
) -> SchedulerLimits:
    """Returns the limits that don't depend on memory. They have no pools yet."""
    has_state = geometry.state_pool is not None
    default_chunk_tokens = CPU_CHUNK_TOKENS if on_cpu else GPU_CHUNK_TOKENS
    return SchedulerLimits(
        pool_pages=(),
        chunk_tokens=settings.per_replica(settings.chunked_prefill_size or default_chunk_tokens),
        max_running=settings.per_replica(settings.max_running_requests),
        max_waiting=settings.per_replica(settings.max_queued_requests),
        max_receiving=0,
        prefix_cache=settings.prefix_cache and settings.transport != "fake",
        slots_per_request=settings.slots_per_request,
        track_interval=_track_interval(settings, geometry) if has_state else 0,
        max_draft_tokens=settings.max_draft_tokens,
    )


def _track_interval(settings: WorkerSettings, geometry: Geometry) -> int:
    given = settings.mamba_track_interval
    if given and given % geometry.page_size:
        raise StartupError(
            f"--mamba-track-interval {given} must be a multiple of --page-size {geometry.page_size}"
        )
    return given or geometry.pages_for(DEFAULT_TRACK_INTERVAL) * geometry.page_size


class _PoolSizer:
    """The state pool is sized first. The KV and window pools then share what it leaves."""

    def __init__(
        self, settings: WorkerSettings, geometry: Geometry, budget: _Budget, on_cpu: bool
    ) -> None:
        self._settings = settings
        self._geometry = geometry
        self._budget = budget
        self._uses_cpu_defaults = on_cpu and settings.mem_fraction_static is None
        self._page_bytes = list(map(geometry.pool_page_bytes, geometry.pools))
        self._base = _limits_from_settings(settings, geometry, on_cpu)

    def choose(self) -> Sizes:
        geometry = self._geometry
        if geometry.state_pool is None:
            limits = self._limits_for_batch(self._base.max_running)
            num_slots = 0
        else:
            num_slots = self._choose_state_slots(self._page_bytes[geometry.state_pool])
            limits = self._limits_for_slots(num_slots)
            num_slots += limits.extra_slots
        kv_pages = self._choose_kv_pages(limits, num_slots)
        limits = replace(limits, pool_pages=self._pool_pages(limits, kv_pages, num_slots))
        if self._uses_cpu_defaults and not self._settings.max_total_tokens:
            limits = replace(limits, cache_allowance=geometry.pages_for(CPU_CACHE_TOKENS))
        pools = self._describe_pools(limits)
        if self._total_bytes(limits.pool_pages) > self._budget.num_bytes:
            flags = "--max-total-tokens" + (" and --max-mamba-cache-size" if num_slots else "")
            raise StartupError(
                f"the pools don't fit: a rank needs {pools}, and has "
                f"{format_bytes(max(0, self._budget.num_bytes))} ({self._budget.explanation}); "
                f"see {flags}"
            )
        summary = f"{pools}; {self._describe_concurrency(limits)}"
        return Sizes(limits, kv_pages * geometry.page_size, summary)

    def _limits_for_batch(self, max_running: int) -> SchedulerLimits:
        """Only decode has requests in transfer beside those that run."""
        settings = self._settings
        limits = replace(self._base, max_running=max_running)
        if not isinstance(settings, DecodeSettings):
            return limits
        if settings.decode_extra_slots is not None:
            extra_slots = settings.per_replica(settings.decode_extra_slots)
        elif max_running <= LARGEST_BATCH_WITH_EXTRA_SLOTS:
            extra_slots = EXTRA_SLOTS_PER_REQUEST * max_running
        else:
            extra_slots = 0
        max_receiving = settings.per_replica(settings.max_pending_handoffs)
        return replace(limits, extra_slots=extra_slots, max_receiving=max_receiving)

    def _limits_for_slots(self, num_slots: int) -> SchedulerLimits:
        num_requests = num_slots // self._base.slots_per_request
        return self._limits_for_batch(min(self._base.max_running, num_requests))

    def _choose_state_slots(self, slot_bytes: int) -> int:
        """Returns the slots for running requests and checkpoints. The extra slots come on top."""
        settings = self._settings
        if settings.max_mamba_cache_size:
            num_slots = settings.per_replica(settings.max_mamba_cache_size)
        else:
            num_slots = self._state_slots_by_ratio(slot_bytes)
        if num_slots < self._base.slots_per_request:
            raise StartupError(
                f"the state pool has {max(0, num_slots)} slots of {format_bytes(slot_bytes)}, "
                f"and a request needs {self._base.slots_per_request}; see --max-mamba-cache-size, "
                "--mamba-full-memory-ratio and --mamba-scheduler-strategy "
                f"({self._budget.explanation})"
            )
        return num_slots

    def _state_slots_by_ratio(self, slot_bytes: int) -> int:
        settings = self._settings
        ratio = settings.mamba_full_memory_ratio or DEFAULT_STATE_RATIO
        state_bytes = self._budget.num_bytes * ratio / (1 + ratio)
        if settings.mamba_full_memory_ratio and (max_tokens := self._max_kv_tokens()):
            # The other pools' size is capped, so the ratio applies to that size.
            kv_pages = max_tokens // self._geometry.page_size
            by_ratio = ratio * self._total_bytes(self._pool_pages(self._base, kv_pages, 0))
            state_bytes = by_ratio if settings.max_total_tokens else min(state_bytes, by_ratio)
        slots_that_fit = int(state_bytes // slot_bytes)
        num_slots = slots_that_fit
        while (
            num_slots > self._base.slots_per_request
            and num_slots + self._limits_for_slots(num_slots).extra_slots > slots_that_fit
        ):
            num_slots -= 1
        if self._uses_cpu_defaults and not settings.mamba_full_memory_ratio:
            return min(num_slots, self._base.max_running * self._base.slots_per_request)
        return num_slots

    def _max_kv_tokens(self) -> int | None:
        """Returns None if only memory limits the KV pool."""
        settings = self._settings
        if settings.max_total_tokens:
            return settings.per_replica(settings.max_total_tokens)
        return settings.per_replica(CPU_POOL_TOKENS) if self._uses_cpu_defaults else None

    def _choose_kv_pages(self, limits: SchedulerLimits, num_slots: int) -> int:
        page_size = self._geometry.page_size
        max_pages = (self._max_kv_tokens() or MAX_POOL_TOKENS) // page_size
        if not max_pages:
            raise StartupError(
                f"the KV pool is smaller than one page of {page_size} tokens; "
                "raise --max-total-tokens or lower --page-size"
            )
        if self._settings.max_total_tokens:
            return max_pages

        def total_bytes(kv_pages: int) -> int:
            return self._total_bytes(self._pool_pages(limits, kv_pages, num_slots))

        # Window pools grow with the KV pool only up to a point, hence the search.
        candidates = range(1, max_pages + 1)
        return max(1, bisect.bisect_right(candidates, self._budget.num_bytes, key=total_bytes))

    def _pool_pages(
        self, limits: SchedulerLimits, kv_pages: int, num_slots: int
    ) -> tuple[int, ...]:
        counts = []
        for pool in self._geometry.pools:
            if pool.is_state:
                counts.append(num_slots)
            elif pool.window:
                counts.append(min(kv_pages, self._useful_window_pages(limits, pool.window)))
            else:
                counts.append(kv_pages)
        return tuple(counts)

    def _useful_window_pages(self, limits: SchedulerLimits, window: int) -> int:
        """A window pool holds every request's window and two chunks, and as much again to cache."""
        per_request = window_pages(self._geometry, window, 1, limits.max_draft_tokens)
        per_chunk = window_pages(
            self._geometry, window, limits.chunk_tokens, limits.max_draft_tokens
        )
        return 2 * ((limits.max_running + limits.extra_slots) * per_request + 2 * per_chunk)

    def _total_bytes(self, pool_pages: tuple[int, ...]) -> int:
        pools = zip(pool_pages, self._page_bytes, strict=True)
        return sum(count * page_bytes for count, page_bytes in pools)

    def _describe_pools(self, limits: SchedulerLimits) -> str:
        descriptions = []
        pools = zip(self._geometry.pools, limits.pool_pages, self._page_bytes, strict=True)
        for pool, count, page_bytes in pools:
            if pool.is_state:
                amount = f"{count - limits.extra_slots} slots + {limits.extra_slots} for transfers"
            else:
                amount = f"{count * self._geometry.page_size} tokens"
            descriptions.append(f"{pool.name} pool {amount} ({format_bytes(count * page_bytes)})")
        return ", ".join(descriptions)

    def _describe_concurrency(self, limits: SchedulerLimits) -> str:
        caps = [(self._base.max_running, "--max-running-requests")]
        for pool, count in zip(self._geometry.pools, limits.pool_pages, strict=True):
            if pool.is_state:
                reason = f"the state pool, at {limits.slots_per_request} a request"
                caps.append(((count - limits.extra_slots) // limits.slots_per_request, reason))
            elif pool.window:
                per_request = window_pages(self._geometry, pool.window, 1, limits.max_draft_tokens)
                reason = "the window pool, once windows are full"
                caps.append((max(1, count // per_request), reason))
            else:
                caps.append((count, "the kv pool"))
        num_requests, reason = min(caps, key=lambda cap: cap[0])
        return f"up to {num_requests} requests run at once, limited by {reason}"
