"""The highest rate of chat requests, arriving at random, that a server answers well."""

import asyncio
import math
import random

from pdmesh.bench.load import Load

FIRST_TOKEN_LIMIT_S, GAP_LIMIT_S, GOOD_SHARE = 3.0, 0.150, 0.9
PROMPT_TOKENS, ANSWER_TOKENS = 256, 64
LOWEST_RATE, HIGHEST_RATE, HALVINGS = 0.02, 5.12, 6
SHORTEST_TRIAL_S = 30.0
"""In less, a queue that grows without end could stay within the first token's limit."""
LONE_REQUESTS = 3


async def is_bad(load: Load) -> bool:
    timing = await load.request(PROMPT_TOKENS, ANSWER_TOKENS)
    return timing.first_token_s > FIRST_TOKEN_LIMIT_S or max(timing.gaps_s) > GAP_LIMIT_S


async def holds(load: Load, rate: float, pauses: list[float]) -> bool:
    """Time in which nothing is under way is skipped, and a trial ends as soon as it has failed."""
    clock = asyncio.get_running_loop().time
    allowance = len(pauses) - math.ceil(GOOD_SHARE * len(pauses))
    under_way: set[asyncio.Task[bool]] = set()

    try:
        for pause in [*pauses[1:], 1e6]:
            under_way.add(asyncio.create_task(is_bad(load)))
            due = clock() + pause / rate
            while under_way and clock() < due:
                ended, under_way = await asyncio.wait(
                    under_way, timeout=due - clock(), return_when=asyncio.FIRST_COMPLETED
                )
                if (allowance := allowance - sum(task.result() for task in ended)) < 0:
                    return False
        return True
    finally:
        for task in under_way:
            task.cancel()
        await asyncio.gather(*under_way, return_exceptions=True)


def pauses_of(requests: int, seed: int) -> list[float]:
    """Exponential, with a mean of exactly 1: each quantile once, in a random order."""
    pauses = [-math.log((index + 0.5) / requests) for index in range(requests)]
    random.Random(seed).shuffle(pauses)
    return [pause * requests / sum(pauses) for pause in pauses]


async def goodput(load: Load, requests: int, seed: int) -> float:
    """Requests a second, by bisection. Zero if no rate held, or if lone requests all fail."""
    if all([await is_bad(load) for _ in range(LONE_REQUESTS)]):
        return 0.0
    low, high, best = LOWEST_RATE, HIGHEST_RATE, 0.0
    for _ in range(HALVINGS):
        rate = math.sqrt(low * high)
        pauses = pauses_of(max(requests, math.ceil(rate * SHORTEST_TRIAL_S)), seed)
        if await holds(load, rate, pauses):
            low = best = rate
        else:
            high = rate
            await load.request(16, 4)  # By its end the cancelled requests have gone.
    return best
