"""The ranks that hold one copy of the model between them, and work on the same requests."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pdmesh.engine.steps import Batch, Entry, Outcome, Step
from pdmesh.worker.ranks import Rank, results
from pdmesh.worker.staging import StagingSpace


class Replica:
    def __init__(self, index: int, ranks: Sequence[Rank], staging_bytes: int) -> None:
        self.index = index
        self.ranks = ranks
        self.staging = StagingSpace(staging_bytes)
        self.pages_prefaulted: Counter[int] = Counter()
        """By pool."""

    async def on_all(self, method: str, *arguments: object) -> list[Any]:
        """One rank's failure is the call's, once every rank has ended."""
        return await results([rank.call(method, *arguments) for rank in self.ranks])


async def run_steps(replicas: Sequence[Replica], steps: list[Step]) -> list[list[Outcome]]:
    """One step on each of the replicas that share their experts."""
    draft_steps = max(work.num_drafts for step in steps for work in step.works)
    calls = []
    for replica, step in zip(replicas, steps, strict=True):
        batch = Batch(list(map(Entry.of, step.works)), step.arrived_pages, draft_steps)
        calls += [rank.call("step", batch) for rank in replica.ranks]
    # Not `results`: when one rank fails, the others wait for it in a collective for ever.
    return (await asyncio.gather(*calls))[:: len(replicas[0].ranks)]
