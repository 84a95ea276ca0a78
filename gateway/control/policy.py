"""Decides when a worker should change its role. It does no I/O, and is told the time."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pdmesh.config.roles import other_role
from pdmesh.config.settings import GatewaySettings

from .demand import Demand, DemandEstimator, WorkerLoad

LEAST_PRESSURE = 0.7
"""A role's pressure is its need over its workers. Below this, its target is met with ease."""
LEAST_GAIN = 0.25
"""The role that gives up a worker must then have this share less pressure than the other had."""
FULL_USE = 0.95
"""Prefill workers that are busier than this don't keep up."""
SETTLING_WINDOWS = 0.25
"""A switch must have been right for this long, with no change to the workers meanwhile."""
FIRST_REVERSAL_WINDOWS = 1.0
LONGEST_REVERSAL_WINDOWS = 16.0
"""A switch back must have been right for longer, and twice as long after each quick reversal."""


@dataclass(frozen=True)
class Decision:
    worker_id: str
    role: str
    reason: str


class BalancingPolicy:
    """It learns of switches from the workers' roles, so that every gateway's policy agrees."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._window_s = settings.balancing_window_s
        self._estimator = DemandEstimator(
            settings.target_ttft_ms / 1000, settings.target_itl_ms / 1000, self._window_s
        )
        self._roles: dict[str, str] = {}
        self._earlier_roles: dict[str, str] = {}
        """The roles before the last change, among them that of a worker that is in mid-switch."""
        self._short_role: str | None = None
        self._short_since_s = 0.0
        self._last_gaining_role: str | None = None
        self._last_switch_s = -math.inf
        self._reversal_windows = FIRST_REVERSAL_WINDOWS
        self.wanted = {"prefill": 1, "decode": 1}
        """The workers of each role that would meet the targets, however many there are."""

    def update(self, now_s: float, loads: Sequence[WorkerLoad]) -> Decision | None:
        """Takes the loads of the workers that serve, about every second."""
        demand = self._estimator.update(now_s, loads)
        self.wanted = {role: max(1, math.ceil(need)) for role, need in demand.needed.items()}
        has_changed = self._note_roles(now_s, loads)
        counts = Counter(load.role for load in loads)
        role = _short_role(demand, counts["prefill"], counts["decode"])
        if has_changed or role != self._short_role:
            self._short_role = role
            self._short_since_s = now_s
        if role is None or now_s - self._short_since_s < self._patience_s(role):
            return None
        candidates = [load for load in loads if load.role != role and load.can_switch]
        if not candidates:
            return None
        least_loaded = min(
            candidates, key=lambda load: (load.prompt_tokens_pending, load.num_requests, load.id)
        )
        needs = (
            f"{each} needs {need:.1f} workers and has {counts[each]}"
            for each, need in demand.needed.items()
        )
        return Decision(least_loaded.id, role, f"{', and '.join(needs)} ({demand.summary})")

    def postpone(self, now_s: float) -> None:
        """A decision couldn't be carried out, so the next one waits for a window."""
        self._short_since_s = now_s + self._window_s

    def _note_roles(self, now_s: float, loads: Sequence[WorkerLoad]) -> bool:
        """Returns whether a worker has come, gone or switched."""
        roles = {load.id: load.role for load in loads}
        if roles == self._roles:
            return False
        known = self._earlier_roles | self._roles
        for worker_id, role in roles.items():
            if known.get(worker_id, role) != role:
                self._note_switch(now_s, role)
        self._earlier_roles = self._roles
        self._roles = roles
        return True

    def _note_switch(self, now_s: float, role: str) -> None:
        longest_s = LONGEST_REVERSAL_WINDOWS * self._window_s
        if now_s - self._last_switch_s > 2 * longest_s:
            self._reversal_windows = FIRST_REVERSAL_WINDOWS
        elif role != self._last_gaining_role:
            self._reversal_windows = min(2 * self._reversal_windows, LONGEST_REVERSAL_WINDOWS)
        self._last_gaining_role = role
        self._last_switch_s = now_s

    def _patience_s(self, role: str) -> float:
        is_reversal = self._last_gaining_role == other_role(role)
        return self._window_s * (self._reversal_windows if is_reversal else SETTLING_WINDOWS)


def _short_role(demand: Demand, num_prefills: int, num_decodes: int) -> str | None:
    """Returns the role that should gain a worker from the other, which always keeps one.

    Decode comes first. Slow steps spoil every stream, while a longer queue delays only some.
    """

    def pressure(role: str, num_workers: int) -> float:
        return demand.needed[role] / num_workers if num_workers else math.inf

    def is_worth_it(short: float, other_afterwards: float) -> bool:
        return short > LEAST_PRESSURE and other_afterwards < (1 - LEAST_GAIN) * short

    if num_prefills > 1:
        decode = pressure("decode", num_decodes)
        can_prefill_keep_up = demand.prompt_work < FULL_USE * (num_prefills - 1)
        if decode > 1 and can_prefill_keep_up:
            return "decode"
        if is_worth_it(decode, pressure("prefill", num_prefills - 1)):
            return "decode"
    if num_decodes > 1:
        prefill = pressure("prefill", num_prefills)
        if demand.prompt_work < FULL_USE * num_prefills:
            prefill = min(prefill, 1)  # While prefill keeps up, decode must stay within its target.
        if is_worth_it(prefill, pressure("decode", num_decodes - 1)):
            return "prefill"
    return None
