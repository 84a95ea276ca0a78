"""Times a worker's steps: alone, on borrowed cores, and beside busy neighbours."""

import asyncio
import enum
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from pdmesh.config.roles import role_of
from pdmesh.config.settings import WorkerSettings
from pdmesh.engine.executor.child_ranks import ChildRank
from pdmesh.simulator.calibration.fit import fit_step_model
from pdmesh.simulator.calibration.probe import DECODE_STEPS, Batch, ProbeLimits, StepProbe
from pdmesh.simulator.costs import Contention, LoadedWorker, WorkerCosts
from pdmesh.simulator.coverage import measured_settings
from pdmesh.simulator.deployment import Placement
from pdmesh.simulator.step_model import StepModel, StepShape
from pdmesh.tasks import until

log = logging.getLogger(__name__)

MAX_ROUNDS = 32
MOST_TIME_RATIO = 4
"""A batch sits out while it has had this many times as long as the batch that has had least."""
SHORT_CONTEXT = 128
LONG_CONTEXT_CHUNKS = 8
"""The longest context that is timed has this many chunks of tokens."""
SMALLEST_CHUNK = 4


class Condition(enum.Enum):
    ALONE = enum.auto()
    BORROWING = enum.auto()
    BESIDE_DECODE = enum.auto()
    BESIDE_PROMPTS = enum.auto()


StepTimes = dict[Condition, dict[StepShape, list[float]]]


@dataclass(frozen=True)
class _Probe:
    process: ChildRank[StepProbe]
    settings: WorkerSettings
    loaded: LoadedWorker
    limits: ProbeLimits


async def measure_workers(placements: Sequence[Placement], budget_s: float) -> list[WorkerCosts]:
    """Times one worker of each kind, where it has the most neighbours.

    Of a kind that has both roles, it takes a decode worker, since only those have CUDA graphs.
    """
    candidates = [
        (placement, [worker, *placement.neighbours_of(worker)])
        for placement in placements
        for worker in placement.plan.workers
    ]
    candidates.sort(key=lambda each: (-len(each[1]), role_of(each[1][0])))
    by_kind: dict[str, tuple[Placement, list[WorkerSettings]]] = {}
    for placement, workers in candidates:
        by_kind.setdefault(str(measured_settings(workers[0])), (placement, workers))
    return [await _measure(*chosen, budget_s / len(by_kind)) for chosen in by_kind.values()]


async def _measure(
    placement: Placement, workers: Sequence[WorkerSettings], budget_s: float
) -> WorkerCosts:
    """Times the first of these workers. The others are its neighbours."""
    processes = [ChildRank[StepProbe](str(each.worker_id), "warning") for each in workers]
    for process, settings in zip(processes, workers, strict=True):
        await process.start(StepProbe, settings, placement.lender_of(settings))
    measured: list[WorkerCosts] = []

    async def measure() -> None:
        offers = await asyncio.gather(*(process.call(StepProbe.load) for process in processes))
        probe, *neighbours = (
            _Probe(process, settings, *offer)
            for process, settings, offer in zip(processes, workers, offers, strict=True)
        )
        log.info("timing the steps of %s for about %.0f s", probe.settings.worker_id, budget_s)
        times = await _time_rounds(probe, neighbours, budget_s)
        measured.append(_fitted(probe, len(neighbours), times))

    await until(measure(), *(process.run() for process in processes))
    return measured[0]


async def _time_rounds(probe: _Probe, neighbours: Sequence[_Probe], budget_s: float) -> StepTimes:
    """Each round has every condition, so that a drift in the machine's speed affects all alike.

    Long steps sit out some rounds. Short ones are bound by memory, whose speed drifts the most, so
    they should be timed often.
    """
    conditions = [Condition.ALONE]
    if probe.limits.can_borrow:
        conditions.append(Condition.BORROWING)
    if neighbours:
        conditions += [Condition.BESIDE_DECODE, Condition.BESIDE_PROMPTS]
    times: StepTimes = {condition: defaultdict(list) for condition in conditions}
    for warm_up in (_busy_batch(probe.limits, each) for each in Condition):
        await probe.process.call(StepProbe.time, warm_up, False)
    deadline = time.monotonic() + budget_s
    spent_s = dict.fromkeys(_batches(probe.limits), 0.0)
    for _ in range(MAX_ROUNDS):
        allowed_s = MOST_TIME_RATIO * min(filter(None, spent_s.values()), default=0.0)
        due = [batch for batch, own_s in spent_s.items() if own_s <= allowed_s]
        for condition in conditions:
            async with _occupied(neighbours, condition):
                for batch in due:
                    borrows = condition is Condition.BORROWING
                    if timed := await probe.process.call(StepProbe.time, batch, borrows):
                        shape, times_s = timed
                        times[condition][shape] += times_s
                        spent_s[batch] += sum(times_s)
        if time.monotonic() > deadline:
            break
    return times


@asynccontextmanager
async def _occupied(neighbours: Sequence[_Probe], condition: Condition) -> AsyncIterator[None]:
    if condition in (Condition.ALONE, Condition.BORROWING):
        neighbours = []
    busy = [
        each.process.call(StepProbe.keep_busy, _busy_batch(each.limits, condition))
        for each in neighbours
    ]
    yield
    await asyncio.gather(*busy, *(each.process.call(StepProbe.rest) for each in neighbours))


def _busy_batch(limits: ProbeLimits, condition: Condition) -> Batch:
    context = min(SHORT_CONTEXT, limits.context_length // 2)
    if condition is Condition.BESIDE_PROMPTS:
        return Batch(0, min(limits.chunk_tokens, limits.context_length - 1), 0)
    return Batch(1, 0, context)


def _doubling(first: int, last: int) -> list[int]:
    return sorted({last, *(first << power for power in range((last // first).bit_length()))})


def _batches(limits: ProbeLimits) -> list[Batch]:
    room = limits.context_length - DECODE_STEPS - 1
    chunk = min(limits.chunk_tokens, room)
    short = min(SHORT_CONTEXT, room // 2)
    long = min(LONG_CONTEXT_CHUNKS * limits.chunk_tokens, room)
    batch_sizes = {*_doubling(1, limits.max_running), *_doubling(3, limits.max_running // 2 or 1)}
    batches = [Batch(rows, 0, short) for rows in sorted(batch_sizes)]
    batches += [Batch(1, 0, long), Batch(4, 0, long // 2), Batch(16, 0, long // 4)]
    batches += [Batch(0, tokens, 0) for tokens in _doubling(SMALLEST_CHUNK, chunk)]
    batches += [Batch(0, chunk, long // 2), Batch(0, chunk // 8, long - chunk // 8)]
    batches.append(Batch(4, chunk // 6, short))
    return [
        batch
        for batch in dict.fromkeys(batches)
        if 0 < batch.decode_rows + min(batch.prompt_tokens, 1) <= limits.max_running
        and batch.context + batch.prompt_tokens <= room
    ]


def _fitted(probe: _Probe, num_neighbours: int, times: StepTimes) -> WorkerCosts:
    models: dict[Condition, StepModel] = {}
    errors = []
    for condition, by_shape in times.items():
        medians_s = {shape: statistics.median(times_s) for shape, times_s in by_shape.items()}
        model = models[condition] = fit_step_model(medians_s)
        errors += [abs(model.duration_s(shape) / s - 1) for shape, s in medians_s.items()]
    log.info("the fit is %.1f%% from the steps' times, on average", 100 * statistics.mean(errors))
    contention = None
    if num_neighbours:
        contention = Contention(
            num_neighbours=num_neighbours,
            beside_decode=models[Condition.BESIDE_DECODE],
            beside_prompts=models[Condition.BESIDE_PROMPTS],
        )
    return WorkerCosts(
        settings=measured_settings(probe.settings),
        loaded=probe.loaded,
        alone=models[Condition.ALONE],
        borrowing=models.get(Condition.BORROWING),
        contention=contention,
    )
