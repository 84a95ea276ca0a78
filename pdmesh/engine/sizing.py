"""Sizes a replica's pools from its settings and its ranks' memory, or refuses with the sums."""

import logging
from dataclasses import dataclass, replace

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.limits import Limits, window_pages
from pdmesh.engine.memory import Memory, size
from pdmesh.errors import StartupError
from pdmesh.kv.geometry import Geometry

log = logging.getLogger(__name__)

CPU_POOL_TOKENS = 65536
CPU_CACHE_TOKENS = 4096
FREE_SHARE = 0.875
"""Where others have taken memory, pools still leave some of the rest for a step's own use."""
DEFAULT_STATE_RATIO = 0.9
DEFAULT_TRACK_INTERVAL = 256
LARGEST_BATCH_WITH_EXTRA_SLOTS = 32


@dataclass(frozen=True)
class Sizes:
    limits: Limits
    kv_tokens: int
    """The longest sequence that the pools hold."""
    summary: str


def choose_sizes(
    settings: WorkerSettings, geometry: Geometry, memory: Memory, weight_bytes: int, on_cpu: bool
) -> Sizes:
    """`geometry`, `memory` and `weight_bytes` are those of a rank."""
    return _Sizer(settings, geometry, memory, weight_bytes, on_cpu).choose()


class _Sizer:
    def __init__(
        self,
        settings: WorkerSettings,
        geometry: Geometry,
        memory: Memory,
        weights: int,
        on_cpu: bool,
    ) -> None:
        self._settings = settings
        self._geometry = geometry
        self._is_modest = on_cpu and settings.mem_fraction_static is None
        self._page_bytes = list(map(geometry.pool_page_bytes, geometry.pools))
        self._budget = memory.static_bytes(settings) - weights
        self._source = f"{memory.explain(settings)}, less {size(weights)} of weights"
        if (free := int(FREE_SHARE * memory.free / memory.num_ranks)) < self._budget:
            self._budget = free
            self._source = f"its part of {FREE_SHARE:.1%} of the {size(memory.free)} that are free"
            if settings.mem_fraction_static:
                log.warning(
                    "a rank's pools get %s, less than --mem-fraction-static allows", self._source
                )
        has_state = geometry.state_pool is not None
        self._base = Limits(
            pool_pages=(),
            chunk_tokens=settings.per_replica(
                settings.chunked_prefill_size or (256 if on_cpu else 8192)
            ),
            max_running=settings.per_replica(settings.max_running_requests),
            max_waiting=settings.per_replica(settings.max_queued_requests),
            max_receiving=0,
            prefix_cache=settings.prefix_cache and settings.transport != "fake",
            slots_per_request=settings.slots_per_request,
            track_interval=self._track_interval() if has_state else 0,
            max_guesses=settings.max_guesses,
        )
        takes_none = self._base.slots_per_request == 1 or not self._base.prefix_cache
        if has_state and settings.mamba_track_interval and takes_none:
            log.warning(
                "--mamba-track-interval does nothing without --prefix-cache and extra_buffer"
            )

    def _track_interval(self) -> int:
        given, page_size = self._settings.mamba_track_interval, self._geometry.page_size
        if given and given % page_size:
            raise StartupError(
                f"--mamba-track-interval {given} must be a multiple of --page-size {page_size}"
            )
        return given or self._geometry.pages_for(DEFAULT_TRACK_INTERVAL) * page_size

    def _with_seats(self, max_running: int) -> Limits:
        settings, limits = self._settings, replace(self._base, max_running=max_running)
        if not isinstance(settings, DecodeSettings):
            return limits
        extra = 2 * max_running if max_running <= LARGEST_BATCH_WITH_EXTRA_SLOTS else 0
        if settings.decode_extra_slots is not None:
            extra = settings.per_replica(settings.decode_extra_slots)
        receiving = settings.per_replica(settings.max_pending_handoffs)
        return replace(limits, extra_slots=extra, max_receiving=receiving)

    def _with_slots(self, slots: int) -> Limits:
        return self._with_seats(min(self._base.max_running, slots // self._base.slots_per_request))

    def _state_slots(self, slot_bytes: int) -> int:
        """Those of running requests and of checkpoints. The extra slots come on top."""
        settings, per_request = self._settings, self._base.slots_per_request
        if settings.max_mamba_cache_size:
            return settings.per_replica(settings.max_mamba_cache_size)
        ratio = settings.mamba_full_memory_ratio or DEFAULT_STATE_RATIO
        share = self._budget * ratio / (1 + ratio)
        if settings.mamba_full_memory_ratio and (tokens := self._wanted_tokens()):
            pages = self._pool_pages(self._base, tokens // self._geometry.page_size, 0)
            wanted = ratio * self._bytes(pages)
            share = wanted if settings.max_total_tokens else min(share, wanted)
        slots = fitting = int(share // slot_bytes)
        while slots > per_request and slots + self._with_slots(slots).extra_slots > fitting:
            slots -= 1
        if settings.mamba_full_memory_ratio or not self._is_modest:
            return slots
        return min(slots, self._base.max_running * per_request)

    def _wanted_tokens(self) -> int | None:
        tokens = self._settings.max_total_tokens or (CPU_POOL_TOKENS if self._is_modest else None)
        return tokens and self._settings.per_replica(tokens)

    def _pool_pages(self, limits: Limits, pages: int, slots: int) -> tuple[int, ...]:
        """A window pool holds every request's window and two chunks, and as much again to cache."""

        def needed(window: int) -> int:
            answer, prompt = (
                window_pages(self._geometry, window, chunk, limits.max_guesses)
                for chunk in (1, limits.chunk_tokens)
            )
            return 2 * ((limits.max_running + limits.extra_slots) * answer + 2 * prompt)

        return tuple(
            slots if pool.is_state else min(pages, needed(pool.window)) if pool.window else pages
            for pool in self._geometry.pools
        )

    def _bytes(self, pool_pages: tuple[int, ...]) -> int:
        return sum(n * each for n, each in zip(pool_pages, self._page_bytes, strict=True))

    def choose(self) -> Sizes:
        geometry, slots, limits = self._geometry, 0, self._with_seats(self._base.max_running)
        if geometry.state_pool is not None:
            slots = self._state_slots(self._page_bytes[geometry.state_pool])
            if slots < limits.slots_per_request:
                raise StartupError(
                    f"the state pool has {max(0, slots)} slots of "
                    f"{size(self._page_bytes[geometry.state_pool])}, and a request needs "
                    f"{limits.slots_per_request}; see --max-mamba-cache-size, "
                    f"--mamba-full-memory-ratio and --mamba-scheduler-strategy ({self._source})"
                )
            limits = self._with_slots(slots)
            slots += limits.extra_slots
        pages = (self._wanted_tokens() or 2**31) // geometry.page_size
        if not pages:
            raise StartupError(
                f"the KV pool is smaller than one page of {geometry.page_size} tokens; "
                "raise --max-total-tokens or lower --page-size"
            )
        if not self._settings.max_total_tokens:
            pages = max(1, self._most_pages(limits, pages, slots))
            if self._is_modest:
                limits = replace(limits, cache_allowance=geometry.pages_for(CPU_CACHE_TOKENS))
        limits = replace(limits, pool_pages=self._pool_pages(limits, pages, slots))
        if self._bytes(limits.pool_pages) > self._budget:
            raise StartupError(
                f"the pools don't fit: a rank needs {self._describe(limits)}, and has "
                f"{size(max(0, self._budget))} ({self._source}); see --max-total-tokens"
                + (" and --max-mamba-cache-size" if slots else "")
            )
        summary = f"{self._describe(limits)}; {self._concurrency(limits)}"
        return Sizes(limits, pages * geometry.page_size, summary)

    def _most_pages(self, limits: Limits, high: int, slots: int) -> int:
        low = 0
        while low < high:
            middle = (low + high + 1) // 2
            fits = self._bytes(self._pool_pages(limits, middle, slots)) <= self._budget
            low, high = (middle, high) if fits else (low, middle - 1)
        return low

    def _describe(self, limits: Limits) -> str:
        parts, pools = [], self._geometry.pools
        for pool, count, each in zip(pools, limits.pool_pages, self._page_bytes, strict=True):
            amount = f"{count * self._geometry.page_size} tokens"
            if pool.is_state:
                amount = f"{count - limits.extra_slots} slots + {limits.extra_slots} for transfers"
            parts.append(f"{pool.name} pool {amount} ({size(count * each)})")
        return ", ".join(parts)

    def _concurrency(self, limits: Limits) -> str:
        options = [(self._base.max_running, "--max-running-requests")]
        for pool, count in zip(self._geometry.pools, limits.pool_pages, strict=True):
            if pool.is_state:
                reason = f"the state pool, at {limits.slots_per_request} a request"
                options.append(((count - limits.extra_slots) // limits.slots_per_request, reason))
            elif pool.window:
                each = window_pages(self._geometry, pool.window, 1, limits.max_guesses)
                options.append((max(1, count // each), "the window pool, once windows are full"))
            else:
                options.append((count, "the kv pool"))
        count, reason = min(options, key=lambda option: option[0])
        return f"up to {count} requests run at once, limited by {reason}"
