"""Has the masks of a replica's constrained sequences computed beside its steps."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.scheduler.steps import SchedulerOutput
from pdmesh.sampling.grammars import Constraint, Masks
from pdmesh.sampling.masks import mask_wait_s


@dataclass(slots=True)
class _Constrained:
    constraint: Constraint
    masks: Masks


class PendingMasks:
    def __init__(self) -> None:
        self.last_step_s = 0.0
        self._by_sequence: dict[Sequence, _Constrained] = {}
        self._quick: list[asyncio.Future[Masks]] = []
        """The masks of ordinary grammars that have been asked for since the last wait."""

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._by_sequence

    def add(self, sequence: Sequence, constraint: Constraint, first_masks: Masks) -> None:
        self._by_sequence[sequence] = _Constrained(constraint, first_masks)

    def remove(self, sequence: Sequence) -> None:
        self._by_sequence.pop(sequence, None)

    def ask(
        self,
        sequence: Sequence,
        on_ready: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """The sequence `awaits_mask` until its masks are ready. After an error it always will."""
        constrained = self._by_sequence[sequence]

        def take(masks: Masks) -> None:
            constrained.masks = masks
            # The masks end at the first draft token that the grammar forbids.
            sequence.draft_tokens = sequence.draft_tokens[: len(masks) - 1]
            sequence.awaits_mask = False
            on_ready()

        sequence.awaits_mask = True
        answer = sequence.tokens[sequence.sampling.answer_start :]
        asked = constrained.constraint.ask(answer, sequence.draft_tokens, take, on_error)
        if constrained.constraint.is_quick:
            self._quick.append(asked)

    async def wait_for_quick(self) -> None:
        """Gives the masks of ordinary grammars a short time to be ready for the next step."""
        asked = self._quick
        self._quick = []
        if asked:
            await asyncio.wait(asked, timeout=mask_wait_s(self.last_step_s))

    def attach(self, step: SchedulerOutput) -> None:
        if self._by_sequence:
            for scheduled in step.scheduled_sequences:
                if constrained := self._by_sequence.get(scheduled.sequence):
                    scheduled.masks = constrained.masks
