"""Runs coroutines side by side, so that none outlives the others or fails unnoticed."""

import asyncio
from collections.abc import Coroutine
from typing import Any

AnyCoroutine = Coroutine[Any, Any, object]


async def together(*coroutines: AnyCoroutine) -> None:
    """Runs all the coroutines. The first to fail cancels the rest, and its exception is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise _first_error(errors) from None


async def until(main: AnyCoroutine, *coroutines: AnyCoroutine) -> None:
    """Works as `together` does, but cancels the other coroutines once `main` returns."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            await main
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise _first_error(errors) from None


def _first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
