"""The routing policies. Each gives a replica a cost; of equals, the longest unused is chosen."""

from collections.abc import Callable

from .members import Prompt, Target

MISS_WEIGHT = 4
"""A token computed again also delays whatever comes after it, and takes room in a second cache."""
HIT_WORTH_REQUESTS = 4
"""A decode replica that has a whole prompt may be this much busier than one that has none."""


def _cache_aware(target: Target, prompt: Prompt) -> float:
    if target.member.is_decode:
        return target.load + HIT_WORTH_REQUESTS * target.uncached_tokens / len(prompt.token_ids)
    return target.load + MISS_WEIGHT * target.uncached_tokens


POLICIES: dict[str, Callable[[Target, Prompt], float]] = {
    "round_robin": lambda target, prompt: 0,
    "least_load": lambda target, prompt: target.load,
    "cache_aware": _cache_aware,
}
