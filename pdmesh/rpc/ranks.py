"""Typed calls to an object that lives on a rank, in this process or in another.

`rank.call(RankWorker.load, assignment)` runs that method on the rank's own `RankWorker`, on one of
the rank's threads. The type checker sees the arguments and the result, as in a direct call.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar, TypeVarTuple, cast

Target_co = TypeVar("Target_co", covariant=True)
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

MAX_THREADS = 4096
"""Each unordered call gets a thread of its own, since a read from a peer can hang."""


class RankCall(NamedTuple):
    """A call as it is sent to a rank. Another process gets the function by its name."""

    function: Callable[..., Any]
    arguments: tuple[object, ...]
    in_order: bool


class Rank(ABC, Generic[Target_co]):
    """A call starts at once, and cancelling its future doesn't stop it."""

    @abstractmethod
    def submit(self, call: RankCall) -> asyncio.Future[Any]:
        """Delivers the call to the rank's `Dispatcher`."""

    def call(
        self, function: Callable[[Target_co, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        return self.submit(RankCall(function, arguments, in_order=False))

    def call_in_order(
        self, function: Callable[[Target_co, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Such calls of one function share a thread, and run in the order of their making."""
        return self.submit(RankCall(function, arguments, in_order=True))


class Dispatcher:
    """Runs calls on a rank's object, on the rank's threads."""

    def __init__(self, target: object) -> None:
        self._target = target
        self._unordered = ThreadPoolExecutor(MAX_THREADS, "rank")
        self._ordered: dict[Callable[..., Any], ThreadPoolExecutor] = {}

    def submit(self, call: RankCall) -> Future[Any]:
        return self._threads_for(call).submit(call.function, self._target, *call.arguments)

    def _threads_for(self, call: RankCall) -> ThreadPoolExecutor:
        if not call.in_order:
            return self._unordered
        if call.function not in self._ordered:
            self._ordered[call.function] = ThreadPoolExecutor(1, call.function.__name__)
        return self._ordered[call.function]


class LocalRank(Rank[Target_co]):
    """A rank in this process."""

    def __init__(self, target: Target_co) -> None:
        self._dispatcher = Dispatcher(target)

    def submit(self, call: RankCall) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._dispatcher.submit(call))


async def wait_for_all(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Returns the calls' results. If any fails, its error is raised only once all have ended."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast(list[Result], outcomes)
