"""How much of a prefill worker one decode worker may hold, whatever the engine."""

from collections.abc import Sequence

PEER_SHARE = 0.5
"""The largest share of a prefill worker's pages, request slots and staging that one peer holds."""


def exceeds_peer_quota(held: Sequence[int], wanted: int, pool_size: int, max_running: int) -> bool:
    """Whether a peer whose requests hold these amounts of the pool must wait for `wanted` more.

    The amounts are all pages or all tokens. A peer's first request is exempt, so that any prompt
    that fits the pool can run.
    """
    if not held:
        return False
    return sum(held) + wanted > PEER_SHARE * pool_size or len(held) >= PEER_SHARE * max_running
