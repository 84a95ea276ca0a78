"""Sends a workload to any server, after a request that warms it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TypeVar

from pdmesh.gateway.tokenizer import Tokenizer

from pdmesh.bench.load import Load
from pdmesh.checkpoint.files import locate
from pdmesh.client.gateway import Gateway

T = TypeVar("T")

VOCAB_SIZE = 32000


@cache
def partial_characters(model: str) -> list[int]:
    """Servers hold such a token back, which looks like a gap, and llama-server may then fail."""
    tokenizer = Tokenizer(locate(model, weights=False))
    return [id_ for id_ in range(tokenizer.size) if "\ufffd" in tokenizer.decode([id_])]


def measure(url: str, model: str, seed: int, workload: Callable[[Load], Awaitable[T]]) -> T:
    async def warm_and_run() -> T:
        async with Gateway(url) as gateway:
            load = Load(gateway, model, VOCAB_SIZE, seed, partial_characters(model))
            await load.request(32, 8)
            return await workload(load)

    return asyncio.run(warm_and_run())
