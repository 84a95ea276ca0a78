"""`pdmesh chat` asks the model one question, or holds a conversation."""

import asyncio
import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from pdmesh.cli.options import ApiKey, ServedName, Url
from pdmesh.client.gateway import DEFAULT_URL, GatewayClient, GatewayError


async def print_answer(
    gateway: GatewayClient, messages: Sequence[Mapping[str, str]], **options: Any
) -> str:
    answer = ""
    try:
        async for text in gateway.chat(messages, **options):
            print(text, end="", flush=True)
            answer += text
    finally:
        if answer:
            print(flush=True)
    return answer


def chat(
    message: Annotated[
        str | None,
        typer.Argument(metavar="MESSAGE", help="One question. Without it, a conversation begins."),
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: ServedName = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Begin with this system prompt.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="An answer has at most this many tokens.")
    ] = None,
    temperature: Annotated[
        float, typer.Option(help="Sample at this temperature. 0 is greedy.")
    ] = 0.6,
) -> None:
    """Talk to the model."""
    history = [{"role": "system", "content": system}] if system else []
    options = {"model": model, "max_tokens": max_tokens, "temperature": temperature}

    async def ask(text: str) -> None:
        question = {"role": "user", "content": text}
        async with GatewayClient(url, api_key) as gateway:
            answer = await print_answer(gateway, [*history, question], **options)
        history.extend([question, {"role": "assistant", "content": answer}])

    if message is not None or not sys.stdin.isatty():
        asyncio.run(ask(sys.stdin.read().strip() if message is None else message))
        return

    async def greet() -> None:
        async with GatewayClient(url, api_key) as gateway:
            card = await gateway.find_model(model)
            print(f"{card.name}. Ctrl-C stops an answer; Ctrl-D leaves.")

    asyncio.run(greet())
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives input() editing and history
    while True:
        try:
            text = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return
        try:
            if text.strip():
                asyncio.run(ask(text))
        except KeyboardInterrupt:
            continue
        except GatewayError as error:
            print(f"pdmesh: {error}", file=sys.stderr)
