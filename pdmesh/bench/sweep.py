"""Measures a benchmark's points: a load at each concurrency and rate, or a replayed trace."""

import asyncio
import contextlib
import itertools
import math
import random
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pdmesh.bench.load import LoadGenerator, RandomPrompts, Send, Timing, now
from pdmesh.bench.role_use import MeshReader, role_use
from pdmesh.bench.traces import BLOCK_TOKENS, PlannedRequest, Replay, Trace
from pdmesh.client.gateway import GatewayClient, GatewayError, Json
from pdmesh.errors import StartupError
from pdmesh.recipes.sections import Benchmark

DEFAULT_CONCURRENCY = 8
DEFAULT_REQUESTS = 100
DEFAULT_VOCAB_SIZE = 32000
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
LOOKAHEAD_S = 0.05
"""A prompt is made this long before it is due."""
WARM_UP = PlannedRequest(None, input_len=8, output_len=2)
SEED_BITS = 32


def new_seed() -> int:
    return secrets.randbits(SEED_BITS)


class Sweep:
    def __init__(self, settings: Benchmark) -> None:
        seed = new_seed() if settings.seed is None else settings.seed
        self._vocab_size = settings.vocab_size or DEFAULT_VOCAB_SIZE
        self.settings = settings.model_copy(update={"seed": seed, "vocab_size": self._vocab_size})
        self._random = random.Random(seed)
        self.prompts = RandomPrompts(self._vocab_size, self._random)
        self._trace = Trace(Path(settings.trace), settings.requests) if settings.trace else None

    def replay(self, served_context: int | None) -> Replay | None:
        """Returns the trace, if there is one, fitted to the context that the server states."""
        if self._trace is None:
            return None
        settings = self.settings
        context_length = min(filter(None, [served_context, settings.context_length]), default=None)
        if context_length is None and settings.long_rows != "error":
            raise StartupError(
                f"the server states no context length to {settings.long_rows} rows by; "
                "give --context-length"
            )
        return self._trace.fit(context_length, settings.long_rows)

    async def points(
        self,
        gateway: GatewayClient,
        model: str,
        replay: Replay | None,
        mesh: MeshReader,
        send: Send | None = None,
    ) -> AsyncIterator[Json]:
        settings = self.settings
        send = send or LoadGenerator(gateway, model, self._vocab_size, None).send
        rates = [None if math.isinf(rate) else rate for rate in settings.rate] or [None]
        concurrencies: list[int | None] = [*settings.concurrency] or [None]
        for concurrency, rate in itertools.product(concurrencies, rates):
            if not (concurrency or rate or replay):
                concurrency = DEFAULT_CONCURRENCY
            self.prompts.forget_blocks()
            requests = replay.requests if replay else list(self._drawn(concurrency, rate))
            await self._warm_up(send, requests[0])
            before = await mesh.read()
            measured = await self._measure(send, requests, concurrency)
            after = await mesh.read()
            if before and after and (use := role_use(before, after, model)):
                measured["role_use"] = use
            yield {"concurrency": concurrency, "rate": rate, **measured}

    async def _warm_up(self, send: Send, first: PlannedRequest) -> None:
        """For the decode phase, this also puts the one repeated prompt into the caches."""
        request = first if self.settings.phase == "decode" else WARM_UP
        await send(self.prompts.make(request), min(WARM_UP.output_len, first.output_len))

    def _drawn(self, concurrency: int | None, rate: float | None) -> Iterator[PlannedRequest]:
        settings = self.settings
        default_count = (
            concurrency * settings.requests_per_client if concurrency else DEFAULT_REQUESTS
        )
        due_s = 0.0
        for _ in range(settings.requests or default_count):
            input_len = self._draw_length(settings.input_len)
            output_len = self._draw_length(settings.answer_tokens)
            request = PlannedRequest(due_s if rate else None, input_len, output_len)
            if settings.phase == "decode":
                blocks = range(math.ceil(settings.input_len / BLOCK_TOKENS))
                request = replace(request, input_len=settings.input_len, blocks=blocks)
            yield request
            if rate:
                due_s += self._random.expovariate(rate)

    def _draw_length(self, longest: int) -> int:
        shortest = max(1, round(longest * self.settings.length_ratio))
        return self._random.randint(shortest, longest)

    async def _measure(
        self, send: Send, requests: Sequence[PlannedRequest], concurrency: int | None
    ) -> Json:
        """TTFT counts from when a request was due, so it includes any wait to be sent."""
        limit = asyncio.Semaphore(concurrency) if concurrency else contextlib.nullcontext()
        timings: list[tuple[PlannedRequest, Timing]] = []
        errors: list[str] = []
        started = now()

        async def send_when_due(request: PlannedRequest) -> None:
            async with limit:
                prompt = self.prompts.make(request)
                if request.due_s is not None:
                    await asyncio.sleep(started + request.due_s - now())
                try:
                    timing = await send(prompt, request.output_len)
                except GatewayError as error:
                    errors.append(str(error))
                    return
            if request.due_s is not None:
                timing = replace(timing, sent_at=started + request.due_s)
            timings.append((request, timing))

        async with asyncio.TaskGroup() as group:
            for request in requests:
                if request.due_s:
                    await asyncio.sleep(started + request.due_s - LOOKAHEAD_S - now())
                group.create_task(send_when_due(request))
        first_error = next(iter(errors), None)
        counts = {"requests": len(requests), "failed": len(errors), "error": first_error}
        return counts | figures(timings, now() - started, self.settings)


def figures(
    timings: Sequence[tuple[PlannedRequest, Timing]], duration_s: float, limits: Benchmark
) -> Json:
    ttfts_ms = []
    itls_ms = []
    num_good = 0
    for _, timing in timings:
        ttft_ms = 1e3 * timing.ttft_s
        request_itls_ms = [1e3 * itl_s for itl_s in timing.itls_s]
        longest_itl_ms = max(request_itls_ms, default=0)
        if ttft_ms <= limits.ttft_limit_ms and longest_itl_ms <= limits.gap_limit_ms:
            num_good += 1
        ttfts_ms.append(ttft_ms)
        itls_ms += request_itls_ms
    return {
        "duration_s": duration_s,
        "requests_per_s": len(timings) / duration_s,
        "input_tokens_per_s": sum(request.input_len for request, _ in timings) / duration_s,
        "output_tokens_per_s": sum(timing.num_tokens for _, timing in timings) / duration_s,
        "good_requests": num_good,
        "goodput_per_s": num_good / duration_s,
        **_percentiles("first_token", ttfts_ms),
        **_percentiles("gap", itls_ms),
    }


def _percentiles(name: str, values_ms: list[float]) -> Json:
    return {
        f"{name}_{label}_ms": float(np.percentile(values_ms, percent)) if values_ms else None
        for label, percent in PERCENTILES.items()
    }
