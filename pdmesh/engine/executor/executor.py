"""Runs a replica's steps on its ranks."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from pdmesh.engine.scheduler.steps import (
    ModelInput,
    SchedulerOutput,
    SequenceInput,
    SequenceOutput,
    decode_shape,
)
from pdmesh.kv_transfer.interface import TransferRank


class Executor(Protocol):
    """The ranks that hold one copy of the model between them, and work on the same requests."""

    @property
    def is_on_cpu(self) -> bool: ...

    @property
    def transfer_ranks(self) -> Sequence[TransferRank]: ...

    def execute(self, model_input: ModelInput) -> Sequence[asyncio.Future[list[SequenceOutput]]]:
        """Queues the step on each rank, and returns their futures. Only rank 0's output counts."""


async def run_steps(
    executors: Sequence[Executor], steps: list[SchedulerOutput]
) -> list[list[SequenceOutput]]:
    """Runs one step on each of the replicas that share their experts, and returns their outputs."""
    draft_steps = max(
        scheduled.num_to_draft for step in steps for scheduled in step.scheduled_sequences
    )
    shape = None
    if len(steps) > 1:
        shape = decode_shape([each.span for each in step.scheduled_sequences] for step in steps)
    calls_by_replica = []
    for executor, step in zip(executors, steps, strict=True):
        sequences = list(map(SequenceInput.of, step.scheduled_sequences))
        model_input = ModelInput(sequences, step.arrived_pages, draft_steps, shape)
        calls_by_replica.append(executor.execute(model_input))
    # The first error is raised at once, since the other ranks then wait in a collective for ever.
    await asyncio.gather(*(call for calls in calls_by_replica for call in calls))
    return [calls[0].result() for calls in calls_by_replica]
