"""An `Executor` whose steps compute nothing, and only take time."""

import asyncio
from collections.abc import Callable, Sequence

from pdmesh.engine.scheduler.steps import ModelInput, SequenceOutput
from pdmesh.kv_transfer.interface import TransferRank
from pdmesh.simulator.costs import LoadedWorker
from pdmesh.simulator.step_model import StepShape
from pdmesh.v1.sampling_pb2 import Token

StartStep = Callable[[StepShape, Callable[[], object]], None]
"""Starts a step of this shape after any earlier ones, and calls back when it has ended."""
NUM_WORDS = 251


class TimedExecutor:
    """A token depends only on its position, so any worker continues an answer in the same way."""

    def __init__(
        self, loaded: LoadedWorker, start_step: StartStep, ranks: Sequence[TransferRank] = ()
    ) -> None:
        self.is_on_cpu = loaded.is_on_cpu
        self.transfer_ranks = ranks
        self._start_step = start_step
        # The middle of a vocabulary has neither special tokens nor parts of characters.
        ids = range(loaded.vocab_size // 2, loaded.vocab_size)[:NUM_WORDS]
        self._words = [SequenceOutput([Token(id=token_id)]) for token_id in ids]

    def execute(self, model_input: ModelInput) -> list[asyncio.Future[list[SequenceOutput]]]:
        sequences = model_input.sequences
        words = self._words
        outputs = [
            words[sequence.span.end % len(words)] if sequence.sampling else SequenceOutput()
            for sequence in sequences
        ]
        ended: asyncio.Future[list[SequenceOutput]] = asyncio.Future()

        def on_end() -> None:
            if not ended.cancelled():
                ended.set_result(outputs)

        self._start_step(StepShape.of([sequence.span for sequence in sequences]), on_end)
        return [ended]
