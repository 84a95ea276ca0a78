"""The phases of a handoff, which both sides share.

    decode (Receiver)                        prefill (Sender)
    reserves pages ─────── open ───────────▶ computes the prompt, chunk by chunk
    reads the pages ◀───── chunk ─────────── as each is computed, and staged if need be
                    ────── read ───────────▶
    forwards it     ◀───── first token ───── when the prompt is computed
    uses the pages  ◀───── confirmation ──── when every chunk was read while it was held

A handoff that fails stays failed: a sender never confirms it, and a receiver never uses it.
"""

import enum
from abc import ABC, abstractmethod
from typing import NoReturn

from pdmesh.kv_transfer.plan.transfer_plan import TransferPlan

HANDOFF_METHOD = "pdmesh.v1.Prefill/Prefill"
"""The gRPC method whose one call carries these messages."""


def end_tokens(plan: TransferPlan, num_tokens: int) -> list[int]:
    """Returns the token at which each pool's last chunk ends. A recurrent state is one token."""
    return [1 if pool_plan.is_state else num_tokens for pool_plan in plan.pool_plans]


def latest_from_tokens(plan: TransferPlan, num_tokens: int) -> list[int]:
    """Returns the `from_tokens` that ask for least. What is left follows the first token."""
    page_size = plan.destinations[0].page_size
    return [end // page_size * page_size for end in end_tokens(plan, num_tokens)]


class HandoffError(Exception):
    """This handoff can't finish. Its request may be tried elsewhere."""


class Phase(enum.Enum):
    OPEN = enum.auto()
    CONFIRMED = enum.auto()
    FAILED = enum.auto()


class HandoffSide(ABC):
    """One side's state machine. Its driver waits no longer than `deadline`, then calls `check`."""

    phase = Phase.OPEN

    @property
    @abstractmethod
    def deadline(self) -> float | None: ...

    @abstractmethod
    def _timeout_reason(self) -> str: ...

    def check(self, now: float) -> None:
        """Raises HandoffError unless the handoff is open and within its deadline."""
        if self.phase is not Phase.OPEN:
            raise HandoffError("the handoff has already ended")
        if self.deadline is not None and now >= self.deadline:
            self.fail(self._timeout_reason())

    def fail(self, reason: str) -> NoReturn:
        self.phase = Phase.FAILED
        raise HandoffError(reason)
