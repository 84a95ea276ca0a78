"""The policy of `local_prefill=auto`: when a decode worker computes a prompt itself."""

from pdmesh.engine.interface import Replica
from pdmesh.engine.request import EngineRequest
from pdmesh.v1.decode_pb2 import PrefillChoice

DELAY_WEIGHT = 0.25
"""How much a prompt's delay to each other request here counts. At 0, prefill would often idle."""


async def is_faster_here(
    replica: Replica, request: EngineRequest, best: PrefillChoice, short_prompt_tokens: int
) -> bool:
    """Compares this replica with the best prefill worker.

    Times are counted in prompt tokens, as if both workers were equally fast. A handoff counts as
    `short_prompt_tokens`.
    """
    uncached_here = len(request.token_ids) - await replica.count_cached_tokens(request)
    time_here = uncached_here + replica.prompt_tokens_pending
    is_idle = not replica.num_requests
    if time_here <= short_prompt_tokens and (is_idle or uncached_here < best.uncached_tokens):
        return True
    # Until a prompt's first token, the gateway counts it in prefill's backlog, even if it is here.
    backlog_there = max(0, best.backlog_tokens - replica.prompt_tokens_accepted)
    time_there = backlog_there + best.uncached_tokens
    delay_to_others = DELAY_WEIGHT * replica.num_requests * uncached_here
    return time_here < replica.spare_share * (time_there - short_prompt_tokens - delay_to_others)
