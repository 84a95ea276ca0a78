"""Running coroutines side by side, so that none outlives or silently fails the others."""

import asyncio
from collections.abc import Coroutine
from typing import Any

Part = Coroutine[Any, Any, object]


async def together(*parts: Part) -> None:
    """Runs them all. The first to fail stops the rest, and its own exception is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for part in parts:
                group.create_task(part)
    except ExceptionGroup as errors:
        raise _first(errors) from None


async def until(main: Part, *parts: Part) -> None:
    """As `together`, but once `main` returns the others are stopped."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in parts]
            await main
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise _first(errors) from None


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
