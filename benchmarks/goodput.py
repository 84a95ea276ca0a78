"""Finds goodput: the highest rate of random arrivals at which a server meets its latency SLOs."""

import asyncio
import math
import random

from pdmesh.bench.load import LoadGenerator

TTFT_SLO_S = 3.0
ITL_SLO_S = 0.150
REQUIRED_SHARE = 0.9
"""A rate holds if this share of its requests meets both SLOs."""
PROMPT_TOKENS = 256
OUTPUT_TOKENS = 64
LOWEST_RATE = 0.02
HIGHEST_RATE = 5.12
BISECTIONS = 6
SHORTEST_TRIAL_S = 30.0
"""In a shorter trial, a queue that grows without bound could still meet the TTFT SLO."""
LONE_REQUESTS = 3
ENDLESS_INTERVAL = 1e6
"""This follows the last arrival, so that the trial waits for every request."""


async def misses_slo(load: LoadGenerator) -> bool:
    timing = await load.request(PROMPT_TOKENS, OUTPUT_TOKENS)
    return timing.ttft_s > TTFT_SLO_S or max(timing.itls_s) > ITL_SLO_S


async def rate_holds(load: LoadGenerator, rate: float, intervals: list[float]) -> bool:
    """Runs one trial, which skips the server's idle time and ends as soon as it has failed."""
    clock = asyncio.get_running_loop().time
    misses_left = len(intervals) - math.ceil(REQUIRED_SHARE * len(intervals))
    in_flight: set[asyncio.Task[bool]] = set()

    try:
        for interval in [*intervals[1:], ENDLESS_INTERVAL]:
            in_flight.add(asyncio.create_task(misses_slo(load)))
            next_arrival = clock() + interval / rate
            while in_flight and clock() < next_arrival:
                finished, in_flight = await asyncio.wait(
                    in_flight, timeout=next_arrival - clock(), return_when=asyncio.FIRST_COMPLETED
                )
                misses_left -= len([task for task in finished if task.result()])
                if misses_left < 0:
                    return False
        return True
    finally:
        for task in in_flight:
            task.cancel()
        await asyncio.gather(*in_flight, return_exceptions=True)


def arrival_intervals(requests: int, seed: int) -> list[float]:
    """Returns exponential intervals with a mean of exactly 1: each quantile once, shuffled."""
    intervals = [-math.log((index + 0.5) / requests) for index in range(requests)]
    random.Random(seed).shuffle(intervals)
    total = sum(intervals)
    return [interval * requests / total for interval in intervals]


async def goodput(load: LoadGenerator, min_requests: int, seed: int) -> float:
    """Returns requests/s, by bisection. It is zero if no rate holds, or all lone requests miss."""
    if all([await misses_slo(load) for _ in range(LONE_REQUESTS)]):
        return 0.0
    low, high = LOWEST_RATE, HIGHEST_RATE
    best = 0.0
    for _ in range(BISECTIONS):
        rate = math.sqrt(low * high)
        requests = max(min_requests, math.ceil(rate * SHORTEST_TRIAL_S))
        if await rate_holds(load, rate, arrival_intervals(requests, seed)):
            low = best = rate
        else:
            high = rate
            # By the end of this request, the server has dropped the cancelled ones.
            await load.request(input_len=16, output_len=4)
    return best
