"""What prefix caches, routing, local prefill and speculation save. See docs/performance.md."""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from servers import pdmesh_up, running

from pdmesh.client.gateway import Gateway
from pdmesh.config.settings import DEFAULT_MODEL

PAGE_SIZE = 16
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
class Answer:
    tokens: list[int]
    cached_tokens: int
    times: list[float]
    """Of each token, since the request was sent."""


async def ask(gateway: Gateway, prompt: str | list[int], count: int, **options: Any) -> Answer:
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}} | options
    started, tokens, times = time.perf_counter(), [], []
    async for event in gateway.stream("/v1/completions", body):
        for choice in event["choices"]:
            tokens += choice["token_ids"]
            times.append(time.perf_counter() - started)
    return Answer(tokens, event["usage"]["prompt_tokens_details"]["cached_tokens"], times)


async def counter(gateway: Gateway, name: str, role: str = "decode") -> int:
    return sum(w[name] for w in (await gateway.get("/mesh"))["workers"] if w["role"] == role)


@asynccontextmanager
async def mesh(model: str, *options: str) -> AsyncIterator[Gateway]:
    with running(pdmesh_up(model, *options), "/ready") as server:
        async with Gateway(server.url) as gateway:
            await ask(gateway, [100] * 8, 4)
            yield gateway


def tokens(count: int) -> list[int]:
    return random.choices(range(100, 32000), k=count)


async def prefix(model: str, runs: int) -> None:
    """A prefix of 1,500 tokens, followed by 32 that differ each time."""
    results: dict[str, list[tuple[float, int]]] = {"new": [], "seen before": []}
    async with mesh(model) as gateway:
        for _ in range(runs):
            shared = tokens(1500)
            for figures in results.values():
                before = await counter(gateway, "kv_bytes_received")
                answer = await ask(gateway, shared + tokens(32), 2)
                moved = await counter(gateway, "kv_bytes_received") - before
                figures.append((answer.times[0], moved))
    print("| Prefix | first token, ms | moved, MB |\n|---|---|---|")
    for name, figures in results.items():
        seconds, moved = map(statistics.median, zip(*figures, strict=True))
        print(f"| {name} | {seconds * 1e3:,.0f} | {moved / 1e6:.1f} |")


async def chats(gateway: Gateway) -> str:
    """12 chats of 4 turns, 4 at a time. The best is what one cache of any size a side would hit."""
    hits, best = [0, 0], [0, 0]
    page_bytes = await counter(gateway, "kv_bytes_received")  # Of the one page that warmed it up.

    async def user() -> None:
        for _ in range(3):
            history = tokens(random.randint(64, 160))
            for turn in range(4):
                history += tokens(random.randint(16, 48))
                answer = await ask(gateway, history, 16)
                hits[0] += answer.cached_tokens // PAGE_SIZE
                hits[1] += -(-len(history) // PAGE_SIZE)
                if turn < 3:
                    best[0] += len(history) // PAGE_SIZE
                    best[1] += (len(history) + 15) // PAGE_SIZE
                history += answer.tokens

    started = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(4)))
    hits[1] -= await counter(gateway, "kv_bytes_received") // page_bytes - 1
    shares = (f"{found / most:.0%}" for found, most in zip(hits, best, strict=True))
    return f"{' | '.join(shares)} | {time.perf_counter() - started:.0f}"


async def routing(model: str, runs: int) -> None:
    print("| Policy | prefill's hits, of the best | decode's | time, s |\n|---|---|---|---|")
    for policy in ("cache_aware", "least_load", "round_robin"):
        random.seed(0)
        options = "--prefill=2", "--decode=2", f"--set=gateway.routing_policy={policy}"
        async with mesh(model, *options) as gateway:
            print(f"| `{policy}` | {await chats(gateway)} |", flush=True)


async def ngram(model: str, runs: int) -> None:
    """One stream of 128 tokens. The two meshes take turns, and must say the same."""
    print("| Task | plain, tokens/s | `ngram` | ratio | accepted of checked |")
    print("|---|---|---|---|---|")
    async with AsyncExitStack() as stack:
        plain, guessing = [
            await stack.enter_async_context(mesh(model, f"--set=decode.speculative_algorithm={x}"))
            for x in ("none", "ngram")
        ]
        for task, (prompt, sampling) in TASKS.items():
            names, rates = ("guesses_accepted", "guesses_checked"), []
            before = [await counter(guessing, name) for name in names]
            for _ in range(3 * runs):
                answers = [await ask(g, prompt, 128, **sampling) for g in (plain, guessing)]
                assert answers[0].tokens == answers[1].tokens
                rates.append([127 / (a.times[-1] - a.times[0]) for a in answers])
            counts = [await counter(guessing, n) - b for n, b in zip(names, before, strict=True)]
            slow, fast = map(statistics.median, zip(*rates, strict=True))
            ratio = statistics.median(ours / theirs for theirs, ours in rates)
            accepted = " of ".join(map(str, counts))
            print(f"| {task} | {slow:.0f} | {fast:.0f} | {ratio:.2f} | {accepted} |", flush=True)


async def local(model: str, runs: int) -> None:
    """Beside 2 streams, a chat's next turn: 40 tokens after 200 of prompt and 200 of answer."""
    print("| `local_prefill` | its first token, ms | streams' longest gap, ms |\n|---|---|---|")
    for mode in ("fallback", "auto"):
        figures = []
        async with mesh(model, f"--set=gateway.local_prefill={mode}") as gateway:
            for _ in range(runs):
                history = tokens(200)
                history += (await ask(gateway, history, 200)).tokens + tokens(40)
                streams = asyncio.gather(*(ask(gateway, tokens(8), 120) for _ in range(2)))
                await asyncio.sleep(0.5)
                first_s = (await ask(gateway, history, 2)).times[0]
                gaps = [b - a for stream in await streams for a, b in pairwise(stream.times)]
                figures.append((first_s * 1e3, max(gaps) * 1e3))
        first_ms, gap_ms = map(statistics.median, zip(*figures, strict=True))
        print(f"| `{mode}` | {first_ms:.0f} | {gap_ms:.0f} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (prefix, routing, local, ngram)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    for name in [args.only] if args.only else parts:
        asyncio.run(parts[name](args.model, args.runs))
        print(flush=True)


if __name__ == "__main__":
    main()
