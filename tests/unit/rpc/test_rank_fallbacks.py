"""A worker's count of its ranks' fallbacks."""

import asyncio
from collections import Counter
from types import SimpleNamespace

from pdmesh.rpc.rank_fallbacks import FallbackCollector
from pdmesh.rpc.ranks import LocalRank


async def test_overlapping_collections_count_each_fallback_of_each_rank_once():
    ranks = [SimpleNamespace(fallbacks=Counter(kernels=1)) for _ in range(2)]
    total = Counter(local_prefill=3)
    collectors = [FallbackCollector(LocalRank(rank), total) for rank in ranks]
    for _ in range(5):
        ranks[0].fallbacks["transport"] += 1
        await asyncio.gather(*(collector.collect() for collector in collectors * 10))
    assert total == {"local_prefill": 3, "kernels": 2, "transport": 5}
