"""The routing policies. Each gives a replica a cost; of equals, the longest unused is chosen."""

from collections.abc import Callable
from typing import NamedTuple

MISS_WEIGHT = 4
"""A token computed again also delays whatever comes after it, and takes room in a second cache."""
HIT_WORTH_REQUESTS = 4
"""A decode replica that has a whole prompt may be this much busier than one that has none."""


class CostWeights(NamedTuple):
    """What each unit of a replica's load costs, and each token of the prompt that it lacks."""

    per_load: float
    per_uncached_token: float


def _round_robin(is_decode: bool, num_prompt_tokens: int) -> CostWeights:
    return CostWeights(per_load=0, per_uncached_token=0)


def _least_load(is_decode: bool, num_prompt_tokens: int) -> CostWeights:
    return CostWeights(per_load=1, per_uncached_token=0)


def _cache_aware(is_decode: bool, num_prompt_tokens: int) -> CostWeights:
    if is_decode:
        return CostWeights(per_load=num_prompt_tokens, per_uncached_token=HIT_WORTH_REQUESTS)
    return CostWeights(per_load=1, per_uncached_token=MISS_WEIGHT)


POLICIES: dict[str, Callable[[bool, int], CostWeights]] = {
    "round_robin": _round_robin,
    "least_load": _least_load,
    "cache_aware": _cache_aware,
}
