"""Measures the time and peak memory to plan a whole prompt's transfer, by the prompt's length."""

import random
import timeit
import tracemalloc
from dataclasses import replace

from tables import publish, table

from pdmesh.bench.transfer import CACHES
from pdmesh.kv.geometry import Geometry, KvDtype, Layout
from pdmesh.kv_transfer.plan.pool_plan import Chunk, PoolPlan

PROMPT_LENGTHS = [8192, 32768, 131072]
WHOLE = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CACHES["large"],))
POOL_PLANS = {
    "matching": PoolPlan(WHOLE.split(1), WHOLE.split(1)),
    "TP 1 to 4, staged": PoolPlan(WHOLE.split(1), WHOLE.split(4), staged=True),
    "page size 16 to 64, direct": PoolPlan(WHOLE.split(1), replace(WHOLE, page_size=64).split(1)),
    "TP 1 to 4, slices": PoolPlan(WHOLE.split(1), WHOLE.split(4)),
}


def scattered_pages(geometry: Geometry, num_tokens: int) -> list[int]:
    """Returns a page table in random order, so that few ranges can be merged."""
    num_pages = geometry.pages_for(num_tokens)
    return random.sample(range(2 * num_pages), num_pages)


def measure(pool_plan: PoolPlan, num_tokens: int) -> str:
    source_pages = scattered_pages(pool_plan.source, num_tokens)
    destination_pages = scattered_pages(pool_plan.destination, num_tokens)
    chunk = Chunk(0, 0, num_tokens, source_pages, destination_pages)

    def plan() -> None:
        pool_plan.ranges(pool_plan.routes[0], chunk)

    best_s = min(timeit.repeat(plan, number=1, repeat=5))
    tracemalloc.start()
    plan()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{best_s * 1e3:.3g} ms, {peak_bytes / 1e6:.3g} MB"


if __name__ == "__main__":
    header = ["Plan", *(f"{length:,} tokens" for length in PROMPT_LENGTHS)]
    rows = [
        [name, *(measure(pool_plan, length) for length in PROMPT_LENGTHS)]
        for name, pool_plan in POOL_PLANS.items()
    ]
    publish("planning", table(header, rows))
