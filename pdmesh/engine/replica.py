"""The built-in engine's `Replica`: an engine core and an executor behind the engine interface."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.engine.core import EngineCore, RequestHandle
from pdmesh.engine.executor.executor import Executor, run_steps
from pdmesh.engine.interface import EngineContext, ReplicaStats
from pdmesh.engine.loop import run_step_loop
from pdmesh.engine.request import EngineRequest
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.scheduler.speculation import Speculator
from pdmesh.kv.spans import NO_PAGE
from pdmesh.kv_transfer.pacing import CpuReadPacer, ReadPacer
from pdmesh.kv_transfer.replica import TransferReplica
from pdmesh.kv_transfer.staging import StagingAllocator
from pdmesh.runtime.hashing import hash_prompt
from pdmesh.runtime.watchdog import watch_steps
from pdmesh.sampling.grammars import Grammars
from pdmesh.tasks import together
from pdmesh.v1.worker_pb2 import PoolUse, RequestStatus

log = logging.getLogger(__name__)


class BuiltinReplica:
    """`Replica` in interface.py says what each method means."""

    def __init__(
        self,
        index: int,
        settings: WorkerSettings,
        scheduler: Scheduler,
        executor: Executor,
        grammars: Grammars,
        context: EngineContext,
    ) -> None:
        self.core = EngineCore(
            scheduler, settings.queue_timeout_s, on_load_change=context.on_load_change
        )
        self.executor = executor
        self.prepare_ranks: Callable[[WorkerSettings], Awaitable[object]] | None = None
        """It readies the ranks for another role, if they need that."""
        is_decode = isinstance(settings, DecodeSettings)
        self._has_whole_mtp_head = is_decode and settings.speculative_algorithm == "nextn"
        self._tune_core(settings)
        self._scheduler = scheduler
        self._grammars = grammars
        ranks = executor.transfer_ranks
        pacer = ReadPacer()
        if executor.is_on_cpu:
            pacer = CpuReadPacer(ranks, scheduler.geometry, lambda: self.is_decoding)
        staging = StagingAllocator(context.transport_config.staging_bytes)
        self.transfer = TransferReplica(index, ranks, staging, pacer)

    async def take_role(self, settings: WorkerSettings) -> None:
        if self.prepare_ranks:
            await self.prepare_ranks(settings)
        self._tune_core(settings)
        if isinstance(settings, DecodeSettings):
            self._scheduler.allow_decoding(
                max_receiving=settings.per_replica(settings.max_pending_handoffs),
                max_draft_tokens=settings.max_draft_tokens if self.core.speculator else 0,
            )

    def _tune_core(self, settings: WorkerSettings) -> None:
        core = self.core
        core.speculator = None
        core.overlap_scheduling = False
        if not isinstance(settings, DecodeSettings):
            return
        core.target_itl_s = settings.target_gap_ms / 1000
        uses_mtp_head = settings.speculative_algorithm == "nextn"
        if uses_mtp_head and not self._has_whole_mtp_head:
            log.warning("decoding without draft tokens: prefill loads only part of an MTP head")
        elif settings.max_draft_tokens:
            core.speculator = Speculator(uses_mtp_head, settings.max_draft_tokens)
        if settings.overlap_scheduling is None:
            core.overlap_scheduling = not (self.executor.is_on_cpu or core.speculator)
        else:
            core.overlap_scheduling = settings.overlap_scheduling

    @asynccontextmanager
    async def admit(self, request: EngineRequest) -> AsyncIterator[RequestHandle]:
        grammar = request.sampling.grammar
        with self._grammars.constrain(grammar) if grammar else nullcontext() as constraint:
            async with self.core.admit(await self._hashed(request), constraint) as handle:
                yield handle

    async def _hashed(self, request: EngineRequest) -> Sequence:
        """Returns the request as a sequence that the scheduler needn't hash."""
        sequence = _to_sequence(request)
        if self._scheduler.limits.prefix_cache:
            page_size = self._scheduler.geometry.page_size
            sequence.keys = await hash_prompt(sequence.tokens, page_size, sequence.salt)
        return sequence

    async def prepare_grammar(self, grammar: str) -> None:
        await self._grammars.prepare(grammar)

    @property
    def num_requests(self) -> int:
        return len(self._scheduler.waiting) + len(self._scheduler.admitted)

    @property
    def is_decoding(self) -> bool:
        return bool(self.core.decoding)

    @property
    def prompt_tokens_pending(self) -> int:
        return self._scheduler.prompt_tokens_pending

    @property
    def prompt_tokens_accepted(self) -> int:
        return sum(
            sequence.num_prompt_tokens - sequence.num_cached
            for sequence in self._sequences
            if sequence.prompt_tokens_pending
        )

    @property
    def spare_share(self) -> float:
        return self.core.spare_share

    def stats(self) -> ReplicaStats:
        scheduler = self._scheduler
        pools = [
            PoolUse(
                name=pool.name,
                total=allocator.total,
                in_use=allocator.in_use,
                cached=allocator.cached,
                quarantined=allocator.quarantined,
            )
            for pool, allocator in zip(scheduler.geometry.pools, scheduler.allocators, strict=True)
        ]
        return ReplicaStats(
            len(scheduler.waiting),
            scheduler.peak_running,
            pools,
            self.core.counters,
            self._decode_occupancy(),
        )

    def _decode_occupancy(self) -> float:
        limits = self._scheduler.limits
        decoding = self.core.decoding
        pages = sum(len(each.pages[0]) - each.pages[0].count(NO_PAGE) for each in decoding)
        # Sequences can share pages, so this may count more of them than are in use.
        pages = min(pages, self._scheduler.allocators[0].in_use)
        return max(len(decoding) / limits.max_running, pages / limits.pool_pages[0])

    def list_requests(self) -> Iterator[RequestStatus]:
        for sequence in self._sequences:
            prompt_tokens = sequence.sampling.answer_start or sequence.num_prompt_tokens
            yield RequestStatus(
                request_id=sequence.request_id,
                replica=self.transfer.index,
                state=sequence.state.name.lower(),
                prompt_tokens=prompt_tokens,
                computed_tokens=sequence.num_computed,
                answer_tokens=len(sequence.tokens) - prompt_tokens,
                pages=sum(len(pages) - pages.count(NO_PAGE) for pages in sequence.pages),
            )

    async def count_cached_tokens(self, request: EngineRequest) -> int:
        return self._scheduler.kv_cache.count_cached_tokens(await self._hashed(request))

    @property
    def cache_keys(self) -> Collection[bytes]:
        return self._scheduler.allocators[0].keys

    def watch_cache(self, on_event: Callable[[bytes, bool], None]) -> None:
        self._scheduler.allocators[0].on_key = on_event

    def flush_cache(self) -> int:
        num_freed = 0
        for allocator in self._scheduler.allocators:
            num_freed += allocator.cached
            allocator.flush()
        return num_freed

    @property
    def _sequences(self) -> list[Sequence]:
        return self._scheduler.admitted + self._scheduler.waiting


async def run_replicas(replicas: list[BuiltinReplica], watchdog_timeout_s: float) -> None:
    """Runs the step loop of replicas that step together. It ends only with an error."""
    cores = [replica.core for replica in replicas]
    executors = [replica.executor for replica in replicas]
    await together(
        run_step_loop(cores, partial(run_steps, executors), time.monotonic),
        watch_steps(lambda: cores[0].current_step, watchdog_timeout_s),
    )


def _to_sequence(request: EngineRequest) -> Sequence:
    return Sequence(
        list(request.token_ids),
        request.sampling,
        request.max_new_tokens,
        request.kind,
        request.stop_token_ids,
        peer=request.peer,
        salt=request.cache_salt,
        request_id=request.request_id,
        arrival=request.arrival,
        priority=request.priority,
        tenant=request.tenant,
        is_resumed=request.is_resumed,
        is_paced=request.is_paced,
        from_tokens=list(request.from_tokens),
        num_computed=len(request.token_ids) - 1 if request.skips_prompt else 0,
    )
