"""Estimates how many workers each role needs to meet its latency target, from workers' counters.

Prefill workers are a queue with several servers. They need as many as prompts keep busy, and then
enough more to keep the wait within what a prompt's own time leaves of the TTFT target.

A decode worker is busy whenever it has one request, so its busy time says nothing. Its step takes a
fixed time, the *floor*, and what its requests add. If those additions keep `work` workers busy,
then with n workers a step takes floor / (1 - work / n).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.v1.worker_pb2 import Work

WAIT_SHARE = 0.25
"""The mean wait may take this share of the time that is left, since many waits are far longer."""
STEP_SHARE = 0.5
"""A step may take this share of the ITL target, since the ITL after a handoff spans two steps."""
LEAST_SLACK = 0.25
"""A target that even an idle worker would miss is taken to be this much longer than its time."""
WORKER_STEP = 0.05
"""Prefill's need is found to within this many workers."""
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
    prompt_work: float
    """The workers that prompts keep busy. With fewer, their queue would grow without end."""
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
            return Demand({"prefill": 0.0, "decode": 0.0}, 0.0, "nothing has been measured")
        # The counters are summed over replicas, so this turns their time into whole workers.
        worker_s = recent.elapsed_s * sum(load.num_replicas for load in loads) / len(loads)
        prefill, of_prefill = self._prefill_need(loads, worker_s)
        decode, of_decode = self._decode_need(loads, worker_s)
        needed = {"prefill": prefill, "decode": decode}
        return Demand(needed, recent.prompt_s / worker_s, f"{of_prefill}; {of_decode}")

    def _prefill_need(self, loads: Sequence[WorkerLoad], worker_s: float) -> tuple[float, str]:
        """Full workers show no more work than they can do, so their backlog counts too."""
        recent = self._recent
        token_s = recent.prompt_s / max(recent.prompt_tokens, 1)
        backlog_s = token_s * sum(load.prompt_tokens_pending for load in loads)
        busy = recent.prompt_s / worker_s
        work = busy + backlog_s / self._window_s * recent.elapsed_s / worker_s
        prompt_s = recent.prompt_s / max(recent.prompts, 1)
        wait_s = WAIT_SHARE * _slack_s(prompt_s, self._ttft_target_s)
        need = work + WORKER_STEP
        while _mean_wait_s(work, need, prompt_s) > wait_s:
            need += WORKER_STEP
        summary = f"prompts keep {busy:.1f} workers busy, with {backlog_s:.0f} s of work waiting"
        return need, summary

    def _decode_need(self, loads: Sequence[WorkerLoad], worker_s: float) -> tuple[float, str]:
        """Batches and KV pools that are full hold requests back, however short the steps are."""
        recent = self._recent
        floor_s = min(filter(None, (load.work.shortest_step_s for load in loads)), default=0.0)
        step_s = recent.decode_s / max(recent.decode_steps, 1)
        work = max(0.0, recent.decode_s - recent.decode_steps * floor_s) / worker_s
        slack_s = _slack_s(floor_s, STEP_SHARE * self._itl_target_s)
        # Work can't exceed the workers that do it, so beyond the target the steps' length counts.
        for_itl = work * max(floor_s + slack_s, step_s) / slack_s
        occupancy = recent.occupancy_s / recent.elapsed_s
        summary = f"decode steps take {1e3 * step_s:.0f} ms, and fill {occupancy:.1f} workers"
        return max(for_itl, occupancy / FULL_OCCUPANCY), summary


def _has_restarted(now: Work, before: Work) -> bool:
    return now.prompt_s < before.prompt_s or now.decode_s < before.decode_s


def _slack_s(idle_s: float, target_s: float) -> float:
    """Returns how much longer than on an idle worker something may take."""
    return max(target_s - idle_s, LEAST_SLACK * idle_s)


def _mean_wait_s(work: float, num_workers: float, prompt_s: float) -> float:
    """This is Sakasegawa's approximation for a queue with random arrivals and service times."""
    chance_of_a_wait = math.pow(work / num_workers, math.sqrt(2 * (num_workers + 1)) - 1)
    return chance_of_a_wait * prompt_s / (num_workers - work)
