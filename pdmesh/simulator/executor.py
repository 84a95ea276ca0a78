"""An `Executor` whose steps compute nothing, and only take time."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from pdmesh.engine.scheduler.steps import ModelInput, SchedulerOutput, SequenceOutput
from pdmesh.kv.spans import TokenSpan
from pdmesh.kv_transfer.interface import TransferRank
from pdmesh.simulator.costs import LoadedWorker
from pdmesh.simulator.step_model import StepShape
from pdmesh.v1.sampling_pb2 import Token

Result = TypeVar("Result")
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
        outputs = [self._output(each.span, each.sampling is not None) for each in sequences]
        return [self._after_step([each.span for each in sequences], outputs)]

    def run_steps(self, steps: list[SchedulerOutput]) -> asyncio.Future[list[list[SequenceOutput]]]:
        """Runs one replica's step as `execute` would, without making a model's input first."""
        ((step,)) = steps
        scheduled = step.scheduled_sequences
        outputs = [self._output(each.span, each.samples) for each in scheduled]
        return self._after_step([each.span for each in scheduled], [outputs])

    def _output(self, span: TokenSpan, samples: bool) -> SequenceOutput:
        return self._words[span.end % len(self._words)] if samples else SequenceOutput()

    def _after_step(self, spans: list[TokenSpan], result: Result) -> asyncio.Future[Result]:
        ended: asyncio.Future[Result] = asyncio.Future()

        def on_end() -> None:
            if not ended.cancelled():
                ended.set_result(result)

        self._start_step(StepShape.of(spans), on_end)
        return ended
