"""The routing policies. Each gives a replica a cost; of equals, the longest unused is chosen."""

from collections.abc import Callable
from typing import NamedTuple

MISS_WEIGHT = 4
"""A token computed again also delays whatever comes after it, and takes room in a second cache."""
HIT_WORTH_REQUESTS = 4
"""A decode replica that has a whole prompt may be this much busier than one that has none."""


class Weights(NamedTuple):
    """What a replica's load costs, and each token of the prompt that it lacks."""

    load: float
    uncached_token: float


def _cache_aware(is_decode: bool, prompt_tokens: int) -> Weights:
    return Weights(prompt_tokens, HIT_WORTH_REQUESTS) if is_decode else Weights(1, MISS_WEIGHT)


POLICIES: dict[str, Callable[[bool, int], Weights]] = {
    "round_robin": lambda is_decode, prompt_tokens: Weights(0, 0),
    "least_load": lambda is_decode, prompt_tokens: Weights(1, 0),
    "cache_aware": _cache_aware,
}
