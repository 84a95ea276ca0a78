"""The ranks that hold one copy of the model between them, and work on the same requests."""

import asyncio
from collections.abc import Sequence
from typing import Any

from pdmesh.engine.sequence import Batch, Work
from pdmesh.v1.sampling_pb2 import Token
from pdmesh.worker.ranks import Rank, results
from pdmesh.worker.staging import StagingSpace


class Replica:
    def __init__(self, index: int, ranks: Sequence[Rank], staging_bytes: int) -> None:
        self.index = index
        self.ranks = ranks
        self.staging = StagingSpace(staging_bytes)

    async def on_all(self, method: str, *arguments: object) -> list[Any]:
        """One rank's failure is the call's, once every rank has ended."""
        return await results([rank.call(method, *arguments) for rank in self.ranks])

    async def run_step(self, step: list[Work]) -> list[Token | None]:
        batch = Batch.of(step)
        # Not `on_all`: when one rank fails, the others wait for it in a collective for ever.
        drawn, *_ = await asyncio.gather(*(rank.call("step", batch) for rank in self.ranks))
        tokens = dict(zip(batch.wanted, drawn, strict=True))
        return [tokens.get(index) for index in range(len(step))]
