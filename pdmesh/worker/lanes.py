"""A worker's replicas with their engines: starting them, and reporting on them."""

import asyncio
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from pdmesh.config.settings import DecodeSettings, WorkerSettings
from pdmesh.config.values import parse_cpus
from pdmesh.engine import build
from pdmesh.engine.engine import Engine
from pdmesh.engine.loop import run_together
from pdmesh.engine.memory import check_model_fits, size
from pdmesh.engine.scheduler import Scheduler
from pdmesh.engine.sizing import Sizes, choose_sizes
from pdmesh.engine.speculation import Speculator
from pdmesh.kernels.base import Kernels
from pdmesh.kernels.native import NativeKernels
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.spans import NO_PAGE
from pdmesh.launch.loans import Loan
from pdmesh.models.spec import ModelSpec
from pdmesh.v1.worker_pb2 import RequestStatus, WorkerStatus
from pdmesh.worker.ranks import Rank
from pdmesh.worker.replica import Replica, run_steps
from pdmesh.worker.shard import Assignment, Shard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lane:
    """A replica, and the engine that schedules its requests."""

    replica: Replica
    engine: Engine


async def load_ranks(
    settings: WorkerSettings, folder: Path, spec: ModelSpec, first: Shard, ranks: Sequence[Rank]
) -> tuple[tuple[Geometry, ...], Sizes]:
    """Loads the model, and returns a replica's geometries and what its ranks have room for."""
    geometries = build.choose_geometries(settings, spec, first.kernels)
    context_length = build.choose_context(settings, spec)
    on_cpu = first.kernels.device.type == "cpu"
    await asyncio.to_thread(
        check_model_fits,
        settings,
        spec,
        folder,
        first.memory(),
        settings.ranks_on_a_node if on_cpu else 1,
    )
    with tempfile.TemporaryDirectory(prefix="pdmesh-") as meeting_folder:
        place = first.open_meeting() if settings.num_nodes > 1 else meeting_folder
        assignment = Assignment(folder, spec, geometries, context_length, place)
        weights = max(await asyncio.gather(*(rank.call("load", assignment) for rank in ranks)))
    memories = await asyncio.gather(*(rank.call("memory") for rank in ranks))
    sizes = choose_sizes(
        settings, geometries[0], min(memories, key=lambda m: m.free), weights, on_cpu
    )
    log.info("each rank: weights %s, %s", size(weights), sizes.summary)
    if sizes.kv_tokens < context_length:
        message = "requests are limited to the KV pool's %d tokens, not %d; see --max-total-tokens"
        log.warning(message, sizes.kv_tokens, context_length)
    return geometries, sizes


def make_engine(
    settings: WorkerSettings, scheduler: Scheduler, on_change: Callable[[], None], on_cpu: bool
) -> Engine:
    engine = Engine(scheduler, settings.queue_timeout_s, on_change=on_change)
    if isinstance(settings, DecodeSettings):
        engine.target_gap_s = settings.target_gap_ms / 1000
        wanted = settings.overlap_scheduling
        engine.overlaps = not (on_cpu or settings.max_guesses) if wanted is None else wanted
        if settings.max_guesses:
            has_head = settings.speculative_algorithm == "nextn"
            engine.speculator = Speculator(has_head, settings.max_guesses)
    return engine


def share_cores(settings: WorkerSettings, kernels: Kernels, engine: Engine) -> None:
    """Lends this worker's cores and borrows another's, if `up` has arranged that."""
    if loan := Loan.of(os.environ):
        engine.while_idle = loan.lending
    if loan and isinstance(kernels, NativeKernels):
        cpus = parse_cpus(loan.terms.cpus) if loan.terms.cpus else ()
        kernels.borrow(loan.lenders_byte, cpus, loan.terms.num_threads)
        engine.speedup = lambda: 1 + loan.threads_now / kernels.num_threads
    elif settings.borrow_cores and "borrow_cores" in settings.model_fields_set:
        log.warning("--borrow-cores does nothing here; see Idle cores in docs/running.md")


def step_loops(lanes: Sequence[Lane], together: int) -> list[Coroutine[Any, Any, NoReturn]]:
    teams = (lanes[start : start + together] for start in range(0, len(lanes), together))
    return [
        run_together([x.engine for x in team], partial(run_steps, [x.replica for x in team]))
        for team in teams
    ]


def report(lanes: Sequence[Lane]) -> WorkerStatus:
    status = WorkerStatus(**sum((lane.engine.counts for lane in lanes), Counter[Any]()))
    for lane in lanes:
        scheduler = lane.engine.scheduler
        load = status.replicas.add(
            requests_active=lane.engine.num_requests,
            prompt_tokens_pending=scheduler.prompt_tokens_pending,
        )
        status.requests_active += load.requests_active
        status.requests_waiting += len(scheduler.waiting)
        status.prompt_tokens_pending += load.prompt_tokens_pending
        status.requests_running_peak += scheduler.peak_running
        status.staging_bytes_in_use += lane.replica.staging.bytes_in_use
    for index, pool in enumerate(lanes[0].engine.scheduler.geometry.pools if lanes else ()):
        use = status.pools.add(name=pool.name)
        for name in ("total", "in_use", "cached", "quarantined"):
            count = sum(getattr(lane.engine.scheduler.allocators[index], name) for lane in lanes)
            setattr(use, name, count)
            setattr(status, f"pages_{name}", getattr(status, f"pages_{name}") + count)
    return status


def requests(lanes: Sequence[Lane]) -> Iterator[RequestStatus]:
    for lane in lanes:
        for sequence in lane.engine.scheduler.admitted + lane.engine.scheduler.waiting:
            prompt_tokens = sequence.sampling.answer_start or sequence.num_prompt_tokens
            yield RequestStatus(
                request_id=sequence.request_id,
                replica=lane.replica.index,
                state=sequence.state.name.lower(),
                prompt_tokens=prompt_tokens,
                computed_tokens=sequence.num_computed,
                answer_tokens=len(sequence.tokens) - prompt_tokens,
                pages=sum(page != NO_PAGE for pages in sequence.pages for page in pages),
            )
