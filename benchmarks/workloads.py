"""Sends a workload to a server."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TypeVar

from pdmesh.gateway.text.tokenizer import Tokenizer

from pdmesh.bench.load import LoadGenerator
from pdmesh.checkpoint.files import locate
from pdmesh.client.gateway import GatewayClient

T = TypeVar("T")

VOCAB_SIZE = 32000
"""Prompts use token ids below this."""


@cache
def partial_character_tokens(model: str) -> list[int]:
    """Returns the tokens that are only part of a character, which the workloads ban.

    Servers hold such a token back, which inflates ITL, and llama-server may fail the request.
    """
    tokenizer = Tokenizer(locate(model, weights=False))
    return [id_ for id_ in range(tokenizer.size) if "\ufffd" in tokenizer.decode([id_])]


def measure(
    url: str, model: str, seed: int, workload: Callable[[LoadGenerator], Awaitable[T]]
) -> T:
    """Runs the workload against any server, after a request that warms the server up."""

    async def warm_and_run() -> T:
        async with GatewayClient(url) as gateway:
            load = LoadGenerator(gateway, model, VOCAB_SIZE, seed, partial_character_tokens(model))
            await load.request(input_len=32, output_len=8)
            return await workload(load)

    return asyncio.run(warm_and_run())


def chat_throughput(url: str, seed: int, requests: int, vocab_size: int = VOCAB_SIZE) -> float:
    """Returns a pdmesh gateway's output tokens/s at the chat load, with no warm-up and no bans."""

    async def chat() -> float:
        async with GatewayClient(url) as gateway:
            model = await gateway.find_model()
            load = LoadGenerator(gateway, model.name, vocab_size, seed)
            figures = await load.chat(requests)
            return figures["output_tokens_per_s"]

    return asyncio.run(chat())
