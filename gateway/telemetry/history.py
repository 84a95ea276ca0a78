"""Keeps half an hour of each model's TTFT, ITL and load, for the page's plots.

A point is added every two seconds while a model has work. An idle gateway adds none, and sleeps.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from pdmesh.membership.registry import RemoteWorker

from ..request import Json
from ..routing.router import Router
from ..routing.workers import WorkerState
from .metrics import TokenCounts

INTERVAL_S = 2.0
MAX_POINTS = 900
MAX_CARRIED_S = 10.0
ROLES = ("prefill", "decode")


@dataclass(frozen=True, slots=True)
class Latency:
    p50_s: float
    p99_s: float


@dataclass(frozen=True, slots=True)
class RoleLoad:
    workers: int
    requests: int
    """The requests that were running or waiting on these workers at the interval's end."""
    busy: float | None
    """The share of their time that went to model steps. It is None if none of them reports it."""


@dataclass(frozen=True, slots=True)
class Point:
    time: float
    """The end of the interval."""
    interval_s: float
    ttft: Latency | None
    itl: Latency | None
    prefill: RoleLoad
    decode: RoleLoad

    @property
    def is_idle(self) -> bool:
        has_load = any(role.requests or role.busy for role in (self.prefill, self.decode))
        return not (self.ttft or self.itl or has_load)


class ModelHistory:
    def __init__(self, router: Router, tokens: TokenCounts) -> None:
        self.model_name = router.model_name
        self.points: deque[Point] = deque(maxlen=MAX_POINTS)
        self._router = router
        self._tokens = tokens
        self._counted_s: dict[str, float] = {}
        """For each incarnation, how much of its `busy_s` the points account for."""

    def on_worker(self, incarnation: str, remote: RemoteWorker | None) -> None:
        """What a worker did before this gateway knew it belongs to no point."""
        if remote is None:
            self._counted_s.pop(incarnation, None)
        elif incarnation in self._router.workers:
            self._counted_s.setdefault(incarnation, remote.busy_s)

    def sample(self, interval_s: float) -> bool:
        """Adds a point for the interval that ends now. Returns False if nothing happened in it."""
        workers = [each for each in self._router.workers.values() if not each.mismatch]
        prefill, decode = (
            self._load([each for each in workers if each.role == role], interval_s)
            for role in ROLES
        )
        ttft = _take_latency(self._tokens.latest_ttfts_s)
        itl = _take_latency(self._tokens.latest_itls_s)
        point = Point(time.time(), interval_s, ttft, itl, prefill, decode)
        if not point.is_idle:
            self.points.append(point)
        return not point.is_idle

    def _load(self, workers: Collection[WorkerState], interval_s: float) -> RoleLoad:
        serving = [each for each in workers if each.is_usable or each.draining_since is not None]
        shares = [self._busy_share(each, interval_s) for each in serving]
        is_reported = any(each.remote.busy_s for each in serving)
        return RoleLoad(
            workers=len(serving),
            requests=sum(map(_num_requests, serving)),
            busy=sum(shares) / len(shares) if is_reported else None,
        )

    def _busy_share(self, worker: WorkerState, interval_s: float) -> float:
        """A step is reported when it ends. What exceeds this interval counts towards the next."""
        busy_s = worker.remote.busy_s
        counted_s = max(self._counted_s[worker.incarnation], busy_s - interval_s - MAX_CARRIED_S)
        added_s = max(0.0, min(busy_s - counted_s, interval_s))
        self._counted_s[worker.incarnation] = counted_s + added_s
        return added_s / interval_s


def _num_requests(worker: WorkerState) -> int:
    return sum(replica.requests_active for replica in worker.remote.loads)


def _take_latency(samples_s: deque[float]) -> Latency | None:
    if not samples_s:
        return None
    samples = np.fromiter(samples_s, float, len(samples_s))
    samples_s.clear()
    p50_s, p99_s = np.quantile(samples, [0.5, 0.99], method="inverted_cdf")
    return Latency(float(p50_s), float(p99_s))


class History:
    def __init__(self, models: Sequence[ModelHistory], has_answers: Callable[[], bool]) -> None:
        self._models = models
        self._has_answers = has_answers
        self._started = time.time()
        self._has_news = asyncio.Event()

    def on_worker(self, incarnation: str, remote: RemoteWorker | None) -> None:
        for model in self._models:
            model.on_worker(incarnation, remote)
        self.wake()

    def wake(self) -> None:
        """A request has come, or a worker's load has changed."""
        self._has_news.set()

    async def run(self) -> NoReturn:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            started = time.monotonic()
            await asyncio.sleep(INTERVAL_S)
            interval_s = time.monotonic() - started
            had_work = [model.sample(interval_s) for model in self._models]
            if any(had_work) or self._has_answers():
                self.wake()

    def describe(self, since: float) -> Json:
        """Has each model's points that are later than `since`, oldest first."""
        return {
            "started": self._started,
            "now": time.time(),
            "interval_s": INTERVAL_S,
            "points": {
                model.model_name: [point for point in model.points if point.time > since]
                for model in self._models
            },
        }
