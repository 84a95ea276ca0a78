"""Measures what prefix caches, cache-aware routing, local prefill and speculation save."""

import argparse
import asyncio
import math
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from results import Cell, Figure, Table
from servers import pdmesh_up, running
from tables import number, publish, table
from workloads import VOCAB_SIZE

from pdmesh.bench.load import ordinary_ids
from pdmesh.client.gateway import GatewayClient
from pdmesh.config.settings import DEFAULT_MODEL

PAGE_SIZE = 16
PREFIX_TOKENS = 1500
SUFFIX_TOKENS = 32
CHAT_CLIENTS = 4
CHATS_PER_CLIENT = 3
CHAT_TURNS = 4
REPLY_TOKENS = 16
NGRAM_OUTPUT_TOKENS = 128
NGRAM_TURNS_PER_RUN = 3
CODE = '''def summarise(orders, tax_rate):
    """Return the total, the average and the largest of the paid orders."""
    total = 0
    count = 0
    largest = None
    for order in orders:
        if order.status != "paid":
            continue
        amount = order.price * order.quantity * (1 + tax_rate)
        total += amount
        count += 1
        if largest is None or amount > largest:
            largest = amount
    average = total / count if count else 0
    return {"total": total, "average": average, "largest": largest}
'''
TASKS = {
    "copy and edit": (
        f"```python\n{CODE}```\n\nThe same function, with `summarise` renamed to `report`:\n\n"
        "```python\ndef report(",
        {"temperature": 0},
    ),
    "story": ("The lighthouse keeper had not seen a ship", {"temperature": 0.8, "seed": 1}),
    "essay": ("The main causes of inflation are", {"temperature": 0.8, "seed": 2}),
}


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    cached_tokens: int
    arrivals_s: list[float]
    """When each token arrived, counted from when the request was sent."""

    @property
    def ttft_ms(self) -> float:
        return 1e3 * self.arrivals_s[0]

    @property
    def max_itl_ms(self) -> float:
        return 1e3 * max(later - earlier for earlier, later in pairwise(self.arrivals_s))

    @property
    def decode_tokens_per_s(self) -> float:
        return (len(self.tokens) - 1) / (self.arrivals_s[-1] - self.arrivals_s[0])


@dataclass
class PageCounts:
    """Totals over the chats' prompts. The ideal hits are those of one unlimited cache a role."""

    prompt_pages: int = 0
    prefill_hits: int = 0
    ideal_prefill_hits: int = 0
    ideal_decode_hits: int = 0


async def complete(
    gateway: GatewayClient, prompt: str | list[int], max_tokens: int, **options: Any
) -> Completion:
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}} | options
    tokens = []
    arrivals_s = []
    sent_at = time.perf_counter()
    async for event in gateway.stream("/v1/completions", body):
        for choice in event["choices"]:
            tokens += choice["token_ids"]
            arrivals_s.append(time.perf_counter() - sent_at)
    details = event["usage"]["prompt_tokens_details"]
    return Completion(tokens, details["cached_tokens"], arrivals_s)


async def decode_counter(gateway: GatewayClient, name: str) -> int:
    """Returns the sum of a counter of /mesh over the decode workers."""
    state = await gateway.get("/mesh")
    return sum(worker[name] for worker in state["workers"] if worker["role"] == "decode")


@asynccontextmanager
async def warm_mesh(model: str, *options: str) -> AsyncIterator[GatewayClient]:
    """The warm-up request moves exactly one page."""
    with running(pdmesh_up(model, *options), "/ready") as server:
        async with GatewayClient(server.url) as gateway:
            await complete(gateway, [100] * 8, max_tokens=4)
            yield gateway


def random_tokens(count: int) -> list[int]:
    return random.choices(ordinary_ids(VOCAB_SIZE), k=count)


def median(samples: list[float], digits: int = 0) -> Figure:
    return Figure(statistics.median(samples), digits=digits, samples=tuple(samples))


async def prefix_cache(model: str, runs: int) -> Table:
    """Sends each long prefix twice, with a suffix that differs each time."""
    cases = ["new", "seen before"]
    ttfts_ms: dict[str, list[float]] = defaultdict(list)
    transferred_mb: dict[str, list[float]] = defaultdict(list)
    async with warm_mesh(model) as gateway:
        for _ in range(runs):
            prefix = random_tokens(PREFIX_TOKENS)
            for case in cases:
                bytes_before = await decode_counter(gateway, "kv_bytes_received")
                prompt = prefix + random_tokens(SUFFIX_TOKENS)
                completion = await complete(gateway, prompt, max_tokens=2)
                bytes_after = await decode_counter(gateway, "kv_bytes_received")
                ttfts_ms[case].append(completion.ttft_ms)
                transferred_mb[case].append((bytes_after - bytes_before) / 1e6)
    rows = [[case, median(ttfts_ms[case]), median(transferred_mb[case], 1)] for case in cases]
    return table(["Prefix", "TTFT, ms", "KV transferred, MB"], rows)


async def _chat(gateway: GatewayClient, counts: PageCounts) -> None:
    history = random_tokens(random.randint(64, 160))
    for turn in range(CHAT_TURNS):
        history += random_tokens(random.randint(16, 48))
        completion = await complete(gateway, history, REPLY_TOKENS)
        counts.prompt_pages += math.ceil(len(history) / PAGE_SIZE)
        counts.prefill_hits += completion.cached_tokens // PAGE_SIZE
        if turn < CHAT_TURNS - 1:
            # The next turn can reuse this prompt. Decode also has KV for the reply, but for its
            # last token.
            counts.ideal_prefill_hits += len(history) // PAGE_SIZE
            counts.ideal_decode_hits += (len(history) + REPLY_TOKENS - 1) // PAGE_SIZE
        history += completion.tokens


async def _hit_rates(gateway: GatewayClient) -> list[Cell]:
    counts = PageCounts()
    page_bytes = await decode_counter(gateway, "kv_bytes_received")  # The warm-up's one page.

    async def client() -> None:
        for _ in range(CHATS_PER_CLIENT):
            await _chat(gateway, counts)

    started_at = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CHAT_CLIENTS)))
    transferred_bytes = await decode_counter(gateway, "kv_bytes_received") - page_bytes
    decode_hits = counts.prompt_pages - transferred_bytes // page_bytes
    return [
        number(100 * counts.prefill_hits / counts.ideal_prefill_hits),
        number(100 * decode_hits / counts.ideal_decode_hits),
        number(time.perf_counter() - started_at),
    ]


async def routing(model: str) -> Table:
    """Sends multi-turn chats to two workers of each role, once for each policy."""
    rows = []
    for policy in ("cache_aware", "least_load", "round_robin"):
        random.seed(0)
        options = "--prefill=2", "--decode=2", f"--set=gateway.routing_policy={policy}"
        async with warm_mesh(model, *options) as gateway:
            rows.append([f"`{policy}`", *await _hit_rates(gateway)])
    return table(["Policy", "prefill hits, % of ideal", "decode hits, % of ideal", "time, s"], rows)


async def _ngram_row(
    plain: GatewayClient, speculative: GatewayClient, task: str, turns: int
) -> list[Cell]:
    prompt, sampling = TASKS[task]
    accepted_before = await decode_counter(speculative, "guesses_accepted")
    checked_before = await decode_counter(speculative, "guesses_checked")
    plain_rates = []
    speculative_rates = []
    speedups = []
    for _ in range(turns):
        expected = await complete(plain, prompt, NGRAM_OUTPUT_TOKENS, **sampling)
        found = await complete(speculative, prompt, NGRAM_OUTPUT_TOKENS, **sampling)
        if found.tokens != expected.tokens:
            sys.exit(f"speculation changed the tokens of the task {task!r}")
        plain_rates.append(expected.decode_tokens_per_s)
        speculative_rates.append(found.decode_tokens_per_s)
        speedups.append(found.decode_tokens_per_s / expected.decode_tokens_per_s)
    return [
        task,
        median(plain_rates),
        median(speculative_rates),
        median(speedups, digits=2),
        number(await decode_counter(speculative, "guesses_accepted") - accepted_before),
        number(await decode_counter(speculative, "guesses_checked") - checked_before),
    ]


async def ngram(model: str, turns: int) -> Table:
    """A plain mesh and a speculative one take turns at one stream."""
    async with (
        warm_mesh(model, "--set=decode.speculative_algorithm=none") as plain,
        warm_mesh(model, "--set=decode.speculative_algorithm=ngram") as speculative,
    ):
        rows = [await _ngram_row(plain, speculative, task, turns) for task in TASKS]
    header = ["Task", "plain, tokens/s", "`ngram`, tokens/s", "ratio"]
    return table([*header, "draft tokens accepted", "checked"], rows)


async def _local_prefill_row(gateway: GatewayClient, mode: str, runs: int) -> list[Cell]:
    ttfts_ms = []
    max_itls_ms = []
    for _ in range(runs):
        first_prompt = random_tokens(200)
        reply = await complete(gateway, first_prompt, max_tokens=200)
        next_prompt = first_prompt + reply.tokens + random_tokens(40)
        streams = asyncio.gather(
            *(complete(gateway, random_tokens(8), max_tokens=120) for _ in range(2))
        )
        await asyncio.sleep(0.5)  # The streams are decoding by then.
        next_turn = await complete(gateway, next_prompt, max_tokens=2)
        ttfts_ms.append(next_turn.ttft_ms)
        max_itls_ms.append(max(stream.max_itl_ms for stream in await streams))
    return [f"`{mode}`", median(ttfts_ms), median(max_itls_ms)]


async def local_prefill(model: str, runs: int) -> Table:
    """Sends a chat's short second turn while two other streams are decoding."""
    rows = []
    for mode in ("fallback", "auto"):
        async with warm_mesh(model, f"--set=gateway.local_prefill={mode}") as gateway:
            rows.append(await _local_prefill_row(gateway, mode, runs))
    return table(["`local_prefill`", "the turn's TTFT, ms", "the streams' max ITL, ms"], rows)


def main() -> None:
    parts = ["prefix", "routing", "local", "ngram"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    name = Path(args.model).name
    if "prefix" in args.parts:
        publish(f"prefix {name}", asyncio.run(prefix_cache(args.model, args.runs)), runs=args.runs)
    if "routing" in args.parts:
        publish(f"routing {name}", asyncio.run(routing(args.model)), runs=1)
    if "local" in args.parts:
        publish(f"local {name}", asyncio.run(local_prefill(args.model, args.runs)), runs=args.runs)
    if "ngram" in args.parts:
        turns = NGRAM_TURNS_PER_RUN * args.runs
        publish(f"ngram {name}", asyncio.run(ngram(args.model, turns)), runs=turns)


if __name__ == "__main__":
    main()
