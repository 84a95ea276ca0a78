"""Has the system supply the memory that a handoff will land in, while prefill still computes.

On a CPU a page's first use costs more than its copy. Left to the last read, that cost would
come between the answer's first and second tokens.
"""

from pdmesh.engine.sequence import Sequence
from pdmesh.kv.spans import NO_PAGE
from pdmesh.worker.lanes import Lane

SLICE_BYTES = 4 << 20


async def prefault(lane: Lane, sequence: Sequence) -> None:
    """Stops once an answer needs the cores. The lowest pages go first, so a count says which."""
    geometry, done = lane.engine.scheduler.geometry, lane.replica.pages_prefaulted
    for index, pages in enumerate(sequence.pages):
        wanted = max(pages, default=NO_PAGE) + 1
        at_once = max(1, SLICE_BYTES // geometry.pool_page_bytes(geometry.pools[index]))
        while (start := done[index]) < wanted and not lane.engine.answering:
            done[index] = stop = min(wanted, start + at_once)
            await lane.replica.on_all("prefault", index, start, stop)
