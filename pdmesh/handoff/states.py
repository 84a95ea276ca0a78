"""The life of a handoff, which both sides share.

    decode (Receiver)                        prefill (Sender)
    reserves pages ─────── open ───────────▶ computes the prompt, chunk by chunk
    reads the pages ◀───── chunk ─────────── as each is computed, and staged if need be
                    ────── read ───────────▶
    forwards it     ◀───── first token ───── when the prompt is computed
    uses the pages  ◀───── confirmation ──── when every chunk was read while it was held

A handoff that fails stays failed: a sender never confirms it, and a receiver never uses it.
"""

import enum
from typing import NoReturn

from pdmesh.kv.plan import Plan


def extents(plan: Plan, num_tokens: int) -> list[int]:
    """For each pool, the token at which its last chunk ends."""
    return [1 if leg.is_state else num_tokens for leg in plan.legs]


class HandoffError(Exception):
    """This handoff can't finish. Its request may be tried elsewhere."""


class Phase(enum.Enum):
    OPEN = enum.auto()
    CONFIRMED = enum.auto()
    FAILED = enum.auto()


class Side:
    """One side's phase. Its driver waits no longer than `deadline`, then calls `check`."""

    phase = Phase.OPEN

    @property
    def deadline(self) -> float | None:
        raise NotImplementedError

    def _overdue(self) -> str:
        raise NotImplementedError

    def check(self, now: float) -> None:
        """Raises unless the handoff is open and within its deadline."""
        if self.phase is not Phase.OPEN:
            raise HandoffError("the handoff has already ended")
        if self.deadline is not None and now >= self.deadline:
            self.fail(self._overdue())

    def fail(self, reason: str) -> NoReturn:
        self.phase = Phase.FAILED
        raise HandoffError(reason)
