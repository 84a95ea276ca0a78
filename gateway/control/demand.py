"""Estimates how many workers each role needs to meet its latency target, from workers' counters.

Both roles follow one model. A role has some *work*, in workers kept busy, and a *floor*, which is
its latency on an idle worker. With n workers its latency is

    floor / (1 - work / n),  so it needs  work / (1 - floor / target)  workers.

For prefill the floor is a prompt's own time, and the rest is queueing. For decode the floor is a
step's fixed cost, and the work is what the requests add to their steps. A decode worker is busy
whenever it has one request, so its busy time alone would say nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.v1.worker_pb2 import Work

TARGET_MARGIN = 0.7
"""The model gives a mean latency, which must lie this far below a target for every request."""
LEAST_ROOM = 0.25
"""A floor near its target can't be met by adding workers, so it only quadruples the need."""
FULL_OCCUPANCY = 0.9


@dataclass(frozen=True)
class WorkerLoad:
    """What one worker has last reported."""

    id: str
    role: str
    work: Work
    prompt_tokens_pending: int
    num_requests: int
    num_replicas: int = 1
    can_switch: bool = True


@dataclass
class _Recent:
    """The workers' counters, summed, with each increase fading as it ages."""

    elapsed_s: float = 0.0
    prompt_s: float = 0.0
    prompt_tokens: float = 0.0
    prompts: float = 0.0
    decode_s: float = 0.0
    decode_steps: float = 0.0
    occupancy_s: float = 0.0

    def fade(self, share: float) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value * share)

    def add(self, now: Work, before: Work) -> None:
        self.prompt_s += now.prompt_s - before.prompt_s
        self.prompt_tokens += now.prompt_tokens - before.prompt_tokens
        self.prompts += now.prompts - before.prompts
        self.decode_s += now.decode_s - before.decode_s
        self.decode_steps += now.decode_steps - before.decode_steps


@dataclass(frozen=True)
class Demand:
    needed: dict[str, float]
    """The workers of each role that would just meet its target."""
    summary: str
    """The measurements behind those numbers, for the log."""


class DemandEstimator:
    """It counts every worker's prompts as prefill's work, wherever they were computed."""

    def __init__(self, ttft_target_s: float, itl_target_s: float, window_s: float) -> None:
        self._ttft_target_s = ttft_target_s
        self._itl_target_s = itl_target_s
        self._window_s = window_s
        self._recent = _Recent()
        self._last_work: dict[str, Work] = {}
        self._last_time_s: float | None = None

    def update(self, now_s: float, loads: Sequence[WorkerLoad]) -> Demand:
        recent = self._recent
        interval_s = 0.0 if self._last_time_s is None else now_s - self._last_time_s
        self._last_time_s = now_s
        recent.fade(math.exp(-interval_s / self._window_s))
        recent.elapsed_s += interval_s
        for load in loads:
            before = self._last_work.get(load.id)
            if before and not _has_restarted(load.work, before):
                recent.add(load.work, before)
            recent.occupancy_s += load.work.decode_occupancy * interval_s
        self._last_work = {load.id: load.work for load in loads}
        if not (loads and recent.elapsed_s):
            return Demand({"prefill": 0.0, "decode": 0.0}, "nothing has been measured")
        # The counters are summed over replicas, so this turns their time into whole workers.
        worker_s = recent.elapsed_s * sum(load.num_replicas for load in loads) / len(loads)
        prefill, of_prefill = self._prefill_need(loads, worker_s)
        decode, of_decode = self._decode_need(loads, worker_s)
        return Demand({"prefill": prefill, "decode": decode}, f"{of_prefill}; {of_decode}")

    def _prefill_need(self, loads: Sequence[WorkerLoad], worker_s: float) -> tuple[float, str]:
        """Full workers show no more work than they can do, so their backlog counts too."""
        recent = self._recent
        token_s = recent.prompt_s / max(recent.prompt_tokens, 1)
        backlog_s = token_s * sum(load.prompt_tokens_pending for load in loads)
        busy = recent.prompt_s / worker_s
        work = busy + backlog_s / self._window_s * recent.elapsed_s / worker_s
        floor_s = recent.prompt_s / max(recent.prompts, 1)
        summary = f"prompts keep {busy:.1f} workers busy, with {backlog_s:.0f} s of work waiting"
        return _need(work, floor_s, self._ttft_target_s), summary

    def _decode_need(self, loads: Sequence[WorkerLoad], worker_s: float) -> tuple[float, str]:
        """Batches and KV pools that are full hold requests back, however short the steps are."""
        recent = self._recent
        floor_s = min(filter(None, (load.work.shortest_step_s for load in loads)), default=0.0)
        work = max(0.0, recent.decode_s - recent.decode_steps * floor_s) / worker_s
        occupancy = recent.occupancy_s / recent.elapsed_s
        step_ms = 1000 * recent.decode_s / max(recent.decode_steps, 1)
        summary = (
            f"decode steps take {step_ms:.0f} ms, and their requests fill {occupancy:.1f} workers"
        )
        return max(_need(work, floor_s, self._itl_target_s), occupancy / FULL_OCCUPANCY), summary


def _has_restarted(now: Work, before: Work) -> bool:
    return now.prompt_s < before.prompt_s or now.decode_s < before.decode_s


def _need(work: float, floor_s: float, target_s: float) -> float:
    return work / max(LEAST_ROOM, 1 - floor_s / (TARGET_MARGIN * target_s))
