"""Measures how much one request or client delays another, on a mesh with default settings."""

import argparse
import asyncio
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import neighbour
from results import Table
from servers import THIS_CHECKOUT, running
from tables import number, paired_ratio, publish, spread, table
from workloads import VOCAB_SIZE, partial_character_tokens

from pdmesh.bench.load import LoadGenerator, ordinary_ids
from pdmesh.client.gateway import GatewayClient, GatewayError, Json
from pdmesh.config.settings import DEFAULT_MODEL, DecodeSettings, GatewaySettings

LONG_TOKENS = 2000
SHORT_TOKENS = 12
SHORT_AFTER_S = 0.05
SHARED_TOKENS = 600
NUM_CHOICES = 8
ANSWER_TOKENS = 16
FLOOD_FACTOR = 10
FLOOD_CHOICES = 16
FLOOD_RETRY_S = 1.0
FLOOD_WARM_UP_S = 5.0
REQUESTS_IN_FLOOD = 20
KEY = "measured-client"
"""It is an admin key, so that the client can read the workers' counters."""
OTHER_KEY = "other-client"


@asynccontextmanager
async def client(url: str, seed: int) -> AsyncIterator[LoadGenerator]:
    banned = partial_character_tokens(DEFAULT_MODEL)
    async with GatewayClient(url, KEY) as gateway:
        load = LoadGenerator(gateway, DEFAULT_MODEL, VOCAB_SIZE, seed, banned)
        await load.request(32, 8)
        yield load


async def passing(url: str, runs: int) -> Table:
    """The two prompts take turns alone and together."""
    ttfts_ms: dict[str, list[float]] = defaultdict(list)
    async with client(url, seed=1) as load:

        async def time_ms(name: str, num_tokens: int, after_s: float = 0) -> None:
            await asyncio.sleep(after_s)
            timing = await load.request(num_tokens, ANSWER_TOKENS)
            ttfts_ms[name].append(1e3 * timing.ttft_s)

        for _ in range(runs):
            await time_ms("short alone", SHORT_TOKENS)
            await time_ms("long alone", LONG_TOKENS)
            await asyncio.gather(
                time_ms("long", LONG_TOKENS), time_ms("short", SHORT_TOKENS, SHORT_AFTER_S)
            )
    rows = [
        [
            f"{num_tokens:,} tokens",
            spread(ttfts_ms[f"{name} alone"]),
            spread(ttfts_ms[name]),
            paired_ratio(ttfts_ms[name], ttfts_ms["long alone"]),
        ]
        for name, num_tokens in [("long", LONG_TOKENS), ("short", SHORT_TOKENS)]
    ]
    return table(["Prompt", "TTFT alone, ms", "together, ms", "ratio to the long one alone"], rows)


async def _work_so_far(gateway: GatewayClient) -> Counter[str]:
    work: Counter[str] = Counter()
    for worker in (await gateway.get("/mesh"))["workers"]:
        work.update(
            {name: worker[name] for name in ("prompt_tokens_computed", "kv_bytes_received")}
        )
    return work


async def choices(url: str) -> Table:
    """Each request has a cache salt of its own, so it finds nothing of another's."""
    prompt = random.Random(0).choices(ordinary_ids(VOCAB_SIZE), k=SHARED_TOKENS)
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
    async with GatewayClient(url, KEY) as gateway:

        async def ask(n: int, seed: int) -> tuple[list[list[int]], Counter[str]]:
            before = await _work_so_far(gateway)
            own = {"n": n, "seed": seed, "cache_salt": f"{n} {seed}", "return_token_ids": True}
            reply = await gateway.post("/v1/completions", body | own)
            answers = [choice["token_ids"] for choice in reply["choices"]]
            return answers, await _work_so_far(gateway) - before

        alone = [await ask(1, seed) for seed in range(NUM_CHOICES)]
        answers, shared_work = await ask(NUM_CHOICES, 0)
    if answers != [answer for (answer,), _ in alone]:
        raise SystemExit("a choice differs from the answer to a request with its seed")
    _, own_work = alone[0]
    names = {"prompt_tokens_computed": "prompt tokens computed", "kv_bytes_received": "bytes moved"}
    rows = [
        [
            label,
            number(own_work[name]),
            number(shared_work[name]),
            number(shared_work[name] / own_work[name], digits=2),
        ]
        for name, label in names.items()
    ]
    return table([f"{SHARED_TOKENS} tokens", "`n=1`", f"`n={NUM_CHOICES}`", "ratio"], rows)


async def _flood(gateway: GatewayClient, outcomes: Counter[str]) -> None:
    """It claims the highest priority, and comes back a second after each refusal."""
    await asyncio.sleep(random.random() * FLOOD_RETRY_S)
    while True:
        body: Json = {
            "prompt": random.choices(ordinary_ids(VOCAB_SIZE), k=32),
            "max_tokens": 32,
            "ignore_eos": True,
            "n": FLOOD_CHOICES,
            "priority": -100,
        }
        try:
            await gateway.post("/v1/completions", body)
            outcomes["served"] += 1
        except GatewayError:
            outcomes["refused"] += 1
            await asyncio.sleep(FLOOD_RETRY_S)


async def flood(url: str) -> Table:
    """The mesh's capacity is all the answers that it can run or queue."""
    capacity = (
        DecodeSettings.model_fields["max_running_requests"].default
        + GatewaySettings.model_fields["max_queued_requests"].default
    )
    flooder: Counter[str] = Counter()
    ttfts_ms = []
    async with client(url, seed=2) as load, GatewayClient(url, OTHER_KEY) as gateway:
        num_clients = FLOOD_FACTOR * capacity // FLOOD_CHOICES
        flooding = asyncio.gather(*(_flood(gateway, flooder) for _ in range(num_clients)))
        await asyncio.sleep(FLOOD_WARM_UP_S)
        for _ in range(REQUESTS_IN_FLOOD):
            with suppress(GatewayError):
                ttfts_ms.append(1e3 * (await load.request(32, 4)).ttft_s)
        flooding.cancel()
        with suppress(asyncio.CancelledError):
            await flooding
    num_refused = REQUESTS_IN_FLOOD - len(ttfts_ms)
    median_ms = number(statistics.median(ttfts_ms)) if ttfts_ms else ""
    rows = [
        ["flooding", number(flooder["served"]), number(flooder["refused"]), ""],
        ["second", number(len(ttfts_ms)), number(num_refused), median_ms],
    ]
    return table(["Key", "requests served", "refused", "median TTFT, ms"], rows)


async def costly_neighbour(url: str, runs: int) -> Table:
    async with client(url, seed=3) as load:
        return await neighbour.compare(url, OTHER_KEY, load, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["passing", "choices", "neighbour", "flood"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    runs = arguments.runs
    keys = ["--set", f"gateway.admin_api_key={KEY}", "--set", f"gateway.api_key={OTHER_KEY}"]
    with running(THIS_CHECKOUT.pdmesh("up", *keys), "/ready") as server:
        if "passing" in arguments.parts:
            publish("passing", asyncio.run(passing(server.url, runs)), runs=runs)
        if "choices" in arguments.parts:
            publish("choices", asyncio.run(choices(server.url)))
        if "neighbour" in arguments.parts:
            publish("neighbour", asyncio.run(costly_neighbour(server.url, runs)), runs=runs)
        if "flood" in arguments.parts:
            publish("flood", asyncio.run(flood(server.url)))


if __name__ == "__main__":
    main()
