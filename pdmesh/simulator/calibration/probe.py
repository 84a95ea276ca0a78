"""A worker's ranks with no server, in a process of their own, running steps of any shape."""

import asyncio
import ctypes
import random
import threading
import time
from collections import Counter
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import uvloop

from pdmesh.config.settings import WorkerSettings
from pdmesh.config.values import parse_cpus
from pdmesh.engine import build
from pdmesh.engine.executor.executor import run_steps
from pdmesh.engine.executor.rank_group import RankGroup
from pdmesh.engine.request import RequestKind
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.sizing.memory import check_model_fits
from pdmesh.engine.sizing.pools import choose_sizes
from pdmesh.kernels.cpu.kernels import NativeKernels
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.models.select import fetch
from pdmesh.rpc.ranks import wait_for_all
from pdmesh.runtime.cores import pin
from pdmesh.sampling.params import SamplingParams
from pdmesh.simulator.costs import LoadedWorker
from pdmesh.simulator.step_model import StepShape

Result = TypeVar("Result")

STAGING_BYTES = 1 << 20
DECODE_STEPS = 2


class Batch(NamedTuple):
    """Decoding sequences, and a chunk of a prompt. Each has `context` tokens before it."""

    decode_rows: int
    prompt_tokens: int
    context: int


class ProbeLimits(NamedTuple):
    chunk_tokens: int
    max_running: int
    context_length: int
    can_borrow: bool


class StepProbe:
    """Its methods block. No KV is computed for a context, since zeros take as long to read."""

    def __init__(self, settings: WorkerSettings, lender: WorkerSettings | None) -> None:
        pin(settings.cpus)
        self._settings = settings
        self._lender = lender
        self._is_lender_idle = ctypes.c_bool(False)
        self._should_rest = threading.Event()
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def load(self) -> tuple[LoadedWorker, ProbeLimits]:
        return self._run(self._load())

    def time(self, batch: Batch, borrows: bool) -> tuple[StepShape, list[float]] | None:
        """Returns the shape and the times of the batch's steps, or None if it doesn't fit."""
        self._is_lender_idle.value = borrows
        try:
            return self._run(self._time(batch))
        finally:
            self._is_lender_idle.value = False

    def keep_busy(self, batch: Batch) -> None:
        """Repeats the batch until `rest` is called."""
        while not self._should_rest.is_set():
            self._run(self._time(batch))
        self._should_rest.clear()

    def rest(self) -> None:
        self._should_rest.set()

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _load(self) -> tuple[LoadedWorker, ProbeLimits]:
        settings = self._settings
        ranks = RankGroup(settings, Counter())
        await ranks.start()
        self._rank_watch = asyncio.create_task(ranks.run())
        kernels = ranks.first.kernels
        folder, whole_spec = fetch(settings)
        spec = build.choose_spec(settings, whole_spec)
        geometries = build.choose_geometries(settings, spec, kernels)
        context_length = build.choose_context(settings, spec)
        ranks_sharing_memory = settings.ranks_on_a_node if ranks.is_on_cpu else 1
        check_model_fits(settings, spec, folder, ranks.first.memory(), ranks_sharing_memory)
        weight_bytes = await ranks.load_model(folder, spec, geometries, context_length)
        loaded = LoadedWorker(
            kernels=kernels.name,
            is_on_cpu=ranks.is_on_cpu,
            vocab_size=spec.vocab_size,
            context_length=spec.context_length,
            geometries=geometries,
            weight_bytes=weight_bytes,
            memory=await ranks.tightest_memory(),
        )
        sizes = choose_sizes(settings, geometries[0], loaded.memory, weight_bytes, ranks.is_on_cpu)
        limits = replace(
            sizes.limits, prefix_cache=False, max_receiving=2 * sizes.limits.max_running
        )
        await ranks.open_kv_caches(limits.pool_pages, TransportConfig([], Network(), STAGING_BYTES))
        self._scheduler = Scheduler(geometries[0], limits)
        self._num_resident = [0] * len(limits.pool_pages)
        (self._executor,) = ranks.executors([self._scheduler])
        self._token_ids = random.choices(range(spec.vocab_size), k=context_length)

        can_borrow = False
        if (lender := self._lender) and isinstance(kernels, NativeKernels):
            cpus = parse_cpus(lender.cpus) if lender.cpus else ()
            kernels.borrow(self._is_lender_idle, cpus, lender.num_threads or 1)
            can_borrow = True
        context_length = min(context_length, sizes.kv_tokens)
        return loaded, ProbeLimits(
            limits.chunk_tokens, limits.max_running, context_length, can_borrow
        )

    async def _time(self, batch: Batch) -> tuple[StepShape, list[float]] | None:
        scheduler = self._scheduler
        sequences = self._sequences(batch)
        try:
            if not self._admit(sequences):
                return None
            times_s = []
            for _ in range(1 if batch.prompt_tokens else DECODE_STEPS):
                step = scheduler.schedule()
                if scheduler.retracted:
                    return None
                await self._make_resident(sequences)
                shape = StepShape.of(each.span for each in step.scheduled_sequences)
                started = time.perf_counter()
                (outputs,) = await run_steps([self._executor], [step])
                times_s.append(time.perf_counter() - started)
                for scheduled, output in zip(step.scheduled_sequences, outputs, strict=True):
                    scheduler.finish(scheduled, [token.id for token in output.tokens])
            return shape, times_s
        finally:
            scheduler.retracted.clear()
            for sequence in sequences:
                scheduler.release(sequence)

    def _sequences(self, batch: Batch) -> list[Sequence]:
        """The decoding sequences start as if a handoff had brought their KV."""
        sampling = SamplingParams()
        sequences = [
            Sequence(
                self._token_ids[: batch.context], sampling, 1 + DECODE_STEPS, RequestKind.RECEIVED
            )
            for _ in range(batch.decode_rows)
        ]
        if batch.prompt_tokens:
            prompt = self._token_ids[: batch.context + batch.prompt_tokens]
            sequences.append(Sequence(prompt, sampling, 1, num_computed=batch.context))
        return sequences

    def _admit(self, sequences: list[Sequence]) -> bool:
        scheduler = self._scheduler
        for sequence in sequences:
            scheduler.submit(sequence)
            if not scheduler.admit():
                return False
            if sequence.kind is RequestKind.RECEIVED:
                sequence.tokens.append(random.choice(self._token_ids))
                scheduler.resume(sequence)
        scheduler.admit()
        return True

    async def _make_resident(self, sequences: list[Sequence]) -> None:
        """Pages that were never written would all be the kernel's one page of zeros."""
        ranks = self._executor.transfer_ranks
        for pool, start_page in enumerate(self._num_resident):
            end_page = 1 + max(max(sequence.pages[pool]) for sequence in sequences)
            if end_page > start_page:
                await wait_for_all(rank.prefault(pool, start_page, end_page) for rank in ranks)
                self._num_resident[pool] = end_page
