"""A real worker whose model costs nothing: free_worker.py ROLE STEP_SECONDS [FLAG...]."""

import runpy
import sys
import time

from pdmesh.engine.steps import Batch, Outcome
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.shard import Shard

WORDS = [Token(id=id_) for id_ in range(1000, 21000)]


class Clock:
    """A step ends a fixed time after the one before it."""

    def __init__(self, step_s: float) -> None:
        self._step_s, self._due = step_s, 0.0

    def step(self, batch: Batch) -> list[Outcome]:
        if self._step_s:
            self._due = max(self._due + self._step_s, time.monotonic())
            time.sleep(max(0.0, self._due - time.monotonic()))
        return [
            Outcome([WORDS[(e.span.end + 997 * e.key) % len(WORDS)]] if e.sampling else [])
            for e in batch.entries
        ]


if __name__ == "__main__":
    role, step_s = sys.argv.pop(1), float(sys.argv.pop(1))
    Shard.step = Clock(step_s).step  # type: ignore[method-assign,assignment]
    runpy.run_module(f"pdmesh.services.{role}", run_name="__main__")
