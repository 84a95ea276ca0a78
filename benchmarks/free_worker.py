"""A real worker whose model costs nothing: free_worker.py ROLE STEP_SECONDS [FLAG...]."""

import runpy
import sys
import time

from pdmesh.engine.executor.rank_worker import RankWorker
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput, SequenceOutput
from pdmesh.v1.sampling_pb2 import Token

WORDS = [Token(id=id_) for id_ in range(1000, 21000)]


class Clock:
    """A step ends a fixed time after the one before it."""

    def __init__(self, step_s: float) -> None:
        self._step_s = step_s
        self._due = 0.0

    def step(self, _: RankWorker, model_input: ModelInput) -> list[SequenceOutput]:
        if self._step_s:
            self._due = max(self._due + self._step_s, time.monotonic())
            time.sleep(max(0.0, self._due - time.monotonic()))
        return [_any_word(sequence) for sequence in model_input.sequences]


def _any_word(sequence: SequenceInput) -> SequenceOutput:
    if not sequence.sampling:
        return SequenceOutput([])
    return SequenceOutput([WORDS[(sequence.span.end + 997 * sequence.key) % len(WORDS)]])


if __name__ == "__main__":
    role = sys.argv.pop(1)
    step_s = float(sys.argv.pop(1))
    RankWorker.step = Clock(step_s).step  # type: ignore[method-assign,assignment]
    runpy.run_module(f"pdmesh.services.{role}", run_name="__main__")
