"""A machine on which workers run steps, and slow each other down.

A step has no fixed length. It speeds up while its worker can borrow an idle neighbour's cores, and
slows down while neighbours compete for memory, so its end moves whenever they start or stop.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pdmesh.simulator.costs import WorkerCosts
from pdmesh.simulator.step_model import StepShape


@dataclass(slots=True)
class _Step:
    shape: StepShape
    overhead_s: float
    on_end: Callable[[], object]
    reading_share: float = 0.0
    duration_s: float = 0.0
    """How long all of the step would take, if the neighbours went on as they are now."""
    ends_at: float = 0.0


class Host:
    def __init__(self, num_cores: int) -> None:
        self._num_cores = num_cores
        self.workers: list[WorkerCores] = []

    def on_change(self) -> None:
        for worker in self.workers:
            worker.adjust_speed()

    def spend(self, cpu_s: float) -> None:
        """Another process computes for this long. With no core free, the workers wait for it."""
        if sum(worker.num_cores_in_use for worker in self.workers) >= self._num_cores:
            for worker in self.workers:
                worker.delay(cpu_s / self._num_cores)


class WorkerCores:
    """One worker's part of a host. It runs that worker's steps, one after another."""

    def __init__(self, host: Host, costs: WorkerCosts, num_threads: int) -> None:
        self._host = host
        self._costs = costs
        self._num_threads = num_threads
        self._loop = asyncio.get_running_loop()
        self._steps: deque[_Step] = deque()
        """The step under way, and any that overlap scheduling has queued behind it."""
        self._timer: asyncio.TimerHandle | None = None
        self._is_idle = True
        self.lender: WorkerCores | None = None
        host.workers.append(self)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Surrounds each wait for work."""
        self._is_idle = True
        self._host.on_change()
        yield

    @property
    def _num_borrowed(self) -> int:
        return self.lender._num_threads if self.lender and self.lender._is_idle else 0

    def speedup(self) -> float:
        """Returns what the engine core takes the borrowed cores to be worth."""
        return 1 + self._num_borrowed / self._num_threads

    @property
    def num_cores_in_use(self) -> int:
        is_computing = not self._is_idle and self._costs.loaded.is_on_cpu
        return self._num_threads + self._num_borrowed if is_computing else 0

    def run(self, shape: StepShape, overhead_s: float, on_end: Callable[[], object]) -> None:
        """`overhead_s` is the time of the worker's event loop, which a GPU's queue can hide."""
        is_hidden = bool(self._steps) and not self._costs.loaded.is_on_cpu
        self._steps.append(_Step(shape, 0.0 if is_hidden else overhead_s, on_end))
        if len(self._steps) == 1:
            self._start(self._steps[0])

    def delay(self, cpu_s: float) -> None:
        """Something else takes the worker's cores for this long."""
        if self._steps and self._costs.loaded.is_on_cpu:
            self._steps[0].ends_at += cpu_s

    def _start(self, step: _Step) -> None:
        self._is_idle = False
        step.duration_s = self._duration_s(step.shape)
        step.ends_at = self._loop.time() + step.duration_s + step.overhead_s
        self._timer = self._loop.call_at(step.ends_at, self._on_timer)
        if len(self._host.workers) > 1:
            step.reading_share = self._costs.alone.reading_share(step.shape)
            self._host.on_change()

    def _on_timer(self) -> None:
        step = self._steps[0]
        if self._timer and step.ends_at > self._timer.when():
            self._timer = self._loop.call_at(step.ends_at, self._on_timer)
            return
        self._steps.popleft()
        step.on_end()
        if self._steps:
            self._start(self._steps[0])

    def adjust_speed(self) -> None:
        if not (self._steps and self._timer):
            return
        step = self._steps[0]
        duration_s = self._duration_s(step.shape)
        if duration_s == step.duration_s:
            return
        now = self._loop.time()
        step.ends_at = now + (step.ends_at - now) * duration_s / step.duration_s
        step.duration_s = duration_s
        if step.ends_at < self._timer.when():
            self._timer.cancel()
            self._timer = self._loop.call_at(step.ends_at, self._on_timer)

    def _duration_s(self, shape: StepShape) -> float:
        costs = self._costs
        alone_s = costs.alone.duration_s(shape)
        if len(self._host.workers) == 1:
            return alone_s
        borrows = costs.borrowing and self._num_borrowed
        own_s = costs.borrowing.duration_s(shape) if costs.borrowing and borrows else alone_s
        reading_shares = [
            other._steps[0].reading_share
            for other in self._host.workers
            if other is not self and other._steps
        ]
        if not (reading_shares and costs.contention):
            return own_s
        # Each busy neighbour is partly like one that decodes, and partly like one in a prompt.
        contention = costs.contention
        num_decoding = sum(reading_shares)
        num_in_prompts = len(reading_shares) - num_decoding
        extra_s = num_decoding * (contention.beside_decode.duration_s(shape) - alone_s)
        extra_s += num_in_prompts * (contention.beside_prompts.duration_s(shape) - alone_s)
        return own_s * (1 + max(0.0, extra_s) / alone_s / contention.num_neighbours)
