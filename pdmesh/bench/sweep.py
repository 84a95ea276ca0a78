"""A benchmark's points: a load at each concurrency and rate, or a trace, and what each measured."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, NonNegativeFloat, PositiveInt

from pdmesh.bench.load import Load, Timing, ordinary_ids
from pdmesh.bench.rows import read_rows
from pdmesh.client.gateway import Gateway, GatewayError, Json
from pdmesh.recipes.sections import Benchmark

DEFAULT_CONCURRENCY = 8
DEFAULT_REQUESTS = 100
DEFAULT_VOCAB_SIZE = 32000
BLOCK_TOKENS = 512
LOOKAHEAD_S = 0.05
"""A prompt is made this long before it is due."""


class TraceRow(BaseModel):
    timestamp: NonNegativeFloat
    input_length: PositiveInt
    output_length: PositiveInt
    hash_ids: list[int] = []


@dataclass(frozen=True)
class Job:
    due_s: float | None
    """None is as soon as there is room."""
    input_len: int
    output_len: int
    blocks: Sequence[int] = ()
    """Prompts with the same blocks start with the same tokens."""


class Sweep:
    def __init__(self, settings: Benchmark) -> None:
        self._settings = settings
        self._random = random.Random(settings.seed)
        self._salt = self._random.random()
        self._vocab_size = settings.vocab_size or DEFAULT_VOCAB_SIZE
        self._trace = read_rows(Path(settings.trace), TraceRow) if settings.trace else []

    async def points(self, gateway: Gateway, model: str) -> AsyncIterator[Json]:
        settings, load = self._settings, Load(gateway, model, self._vocab_size, None)
        rates = [None if math.isinf(rate) else rate for rate in settings.rate] or [None]
        limits: list[int | None] = [*settings.concurrency] or [None]
        for limit, rate in itertools.product(limits, rates):
            limit = limit or (None if rate or self._trace else DEFAULT_CONCURRENCY)
            self._salt = self._random.random()  # An earlier point leaves nothing in a cache.
            jobs = list(self._jobs(limit, rate))
            warm_up = jobs[0] if settings.phase == "decode" else Job(None, 8, 2)
            await load.send(self._prompt(warm_up), 2 if jobs[0].output_len > 1 else 1)
            yield {"concurrency": limit, "rate": rate, **await self._measure(load, jobs, limit)}

    def _jobs(self, limit: int | None, rate: float | None) -> Iterator[Job]:
        settings, chance = self._settings, self._random
        rows = sorted(self._trace, key=lambda row: row.timestamp)[: settings.requests]
        for row in rows:
            due_s = (row.timestamp - rows[0].timestamp) / 1000
            yield Job(due_s, row.input_length, row.output_length, row.hash_ids)
        if rows:
            return

        def drawn(most: int) -> int:
            return chance.randint(max(1, round(most * settings.length_ratio)), most)

        count = settings.requests or (
            limit * settings.requests_per_client if limit else DEFAULT_REQUESTS
        )
        due_s = 0.0
        for _ in range(count):
            job = Job(
                due_s if rate else None, drawn(settings.input_len), drawn(settings.answer_tokens)
            )
            if settings.phase == "decode":
                blocks = range(-(-settings.input_len // BLOCK_TOKENS))
                job = replace(job, input_len=settings.input_len, blocks=blocks)
            yield job
            due_s += chance.expovariate(rate) if rate else 0

    def _prompt(self, job: Job) -> list[int]:
        ids, prompt = ordinary_ids(self._vocab_size), []
        for block in job.blocks[: -(-job.input_len // BLOCK_TOKENS)]:
            prompt += random.Random(f"{self._salt} {block}").choices(ids, k=BLOCK_TOKENS)
        rest = self._random.choices(ids, k=max(0, job.input_len - len(prompt)))
        return prompt[: job.input_len] + rest

    async def _measure(self, load: Load, jobs: Sequence[Job], limit: int | None) -> Json:
        """A request that is due waits for room on its own time, so a slow server hides nothing."""
        room = asyncio.Semaphore(limit) if limit else contextlib.nullcontext()
        timings: list[tuple[Job, Timing]] = []
        errors: list[str] = []
        started = time.perf_counter()

        async def send(job: Job) -> None:
            async with room:
                prompt = self._prompt(job)
                if job.due_s is not None:
                    await asyncio.sleep(started + job.due_s - time.perf_counter())
                try:
                    timing = await load.send(prompt, job.output_len)
                except GatewayError as error:
                    errors.append(str(error))
                    return
            due = timing.sent_at if job.due_s is None else started + job.due_s
            timings.append((job, replace(timing, sent_at=due)))

        async with asyncio.TaskGroup() as group:
            for job in jobs:
                if job.due_s:
                    await asyncio.sleep(started + job.due_s - LOOKAHEAD_S - time.perf_counter())
                group.create_task(send(job))
        outcome = {"requests": len(jobs), "failed": len(errors), "error": next(iter(errors), None)}
        return outcome | figures(timings, time.perf_counter() - started, self._settings)


def figures(timings: Sequence[tuple[Job, Timing]], duration_s: float, limits: Benchmark) -> Json:
    firsts = [1e3 * timing.first_token_s for _, timing in timings]
    gaps = [[1e3 * gap for gap in timing.gaps_s] for _, timing in timings]
    num_good = sum(
        first <= limits.ttft_limit_ms and max(own, default=0) <= limits.gap_limit_ms
        for first, own in zip(firsts, gaps, strict=True)
    )

    def percentiles(name: str, values: list[float]) -> Json:
        return {
            f"{name}_{label}_ms": float(np.percentile(values, rank)) if values else None
            for label, rank in (("p50", 50), ("p90", 90), ("p99", 99), ("max", 100))
        }

    return {
        "duration_s": duration_s,
        "requests_per_s": len(timings) / duration_s,
        "input_tokens_per_s": sum(job.input_len for job, _ in timings) / duration_s,
        "output_tokens_per_s": sum(timing.num_tokens for _, timing in timings) / duration_s,
        "good_requests": num_good,
        "goodput_per_s": num_good / duration_s,
        **percentiles("first_token", firsts),
        **percentiles("gap", [gap for own in gaps for gap in own]),
    }
